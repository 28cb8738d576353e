/* Running a placed product, and what each of its runs must give. */
#include <pthread.h>

#include "core/check.h"
#include "core/memory.h"
#include "support/watchdog.h"
#include "verify/tester.h"

/* Multiply-adds that the reference may spend on a case. Beyond them it samples the outputs. */
#define REFERENCE_WORK 30e6

/* One product at a time, so that a hang or a fault is laid at the right door. */
nmm_status run_watched(test_fixture *f, const nmm_plan *plan, const nmm_call *call, int runs,
                       const char *label) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    watch_begin(label, 1);
    /* Ends the copies, since a product that overlaps may read its weight early. */
    nmm_status status = nmm_synchronize(f->device, NULL);
    bool was_sound = status == NMM_OK;
    for (int i = 0; i < runs && status == NMM_OK; i++) status = nmm_plan_run(plan, call);
    if (status == NMM_OK) status = nmm_synchronize(f->device, NULL);
    watch_end();
    pthread_mutex_unlock(&turn);
    if (status != NMM_DEVICE_FAILED || !was_sound) return status;
    char cause[LABEL_BYTES];
    snprintf(cause, sizeof cause, "%s", nmm_last_error());
    return FAIL(status, "THIS PRODUCT FAULTED: %s", cause);
}

/* Covers the outputs that were not sampled too. */
static nmm_status expect_all_written(const nmm_array *y) {
    spread left = {0};
    for (int64_t row = 0; row < y->rows; row++) {
        const void *start = element_address(y, row, 0);
        const uint32_t *wide = start;
        const uint16_t *narrow = start;
        for (int64_t col = 0; col < y->cols; col++)
            if (y->dtype == NMM_F32 ? wide[col] == UINT32_MAX : narrow[col] == UINT16_MAX)
                spread_add(&left, row, col, NAN, 0);
    }
    return spread_verdict(&left, "still poisoned: y", y->rows * y->cols);
}

nmm_status expect_same_bits(const char *when, const nmm_array *again, const nmm_array *first) {
    size_t row_bytes = elements_bytes(first->dtype, first->cols);
    for (int64_t row = 0; row < first->rows; row++) {
        if (!memcmp(element_address(again, row, 0), element_address(first, row, 0), row_bytes))
            continue;
        if (expect_equal("y", again, first) != NMM_OK)
            return WRONG("%s, %s", when, nmm_last_error());
        return WRONG("%s, row %" PRId64 " of y has other bits", when, row);
    }
    return NMM_OK;
}

nmm_status expect_reference(const ref_product *p, const nmm_array *y) {
    if (p->experts) return expect_each_expert(p, y);
    double outputs = REFERENCE_WORK / (double)p->x.cols;
    int64_t rows = larger((int64_t)sqrt(outputs), (int64_t)(outputs / (double)p->n));
    rows = larger(smaller(rows, p->m), 1);
    expectation e = expect_product(p, rows, (int64_t)(outputs / (double)rows) + 1);
    for (int64_t i = 0; i < e.row_count; i++) observe_row(&e, i, y, e.rows[i]);
    return judge(&e);
}

/* With Y itself as a listed operand, if that one's rule and dtype allow. */
static nmm_status run_in_place(test_fixture *f, const nmm_plan *plan, nmm_call call, int index,
                               const nmm_array *first, const char *label) {
    nmm_operand listed[ROLES];
    memcpy(listed, call.operands, (size_t)call.operand_count * sizeof *listed);
    call.operands = listed;
    nmm_array *apart = &listed[index].array, again;
    if (!operand_rules[listed[index].role].may_be_y || apart->dtype != call.y.dtype ||
        apart->col_stride != 1)
        return NMM_OK;
    view from = view_of(apart), to = view_of(&call.y);
    TRY(copy_view(f->device, &to, &from, NULL));
    *apart = call.y;
    TRY(run_watched(f, plan, &call, 1, label));
    TRY(read_operand(f, "y", &call.y, &again));
    return expect_same_bits("in place", &again, first);
}

nmm_status give_workspace(test_fixture *f, const nmm_plan *plan, nmm_call *call,
                          nmm_array *workspace) {
    nmm_plan_info info;
    TRY(nmm_plan_describe(plan, call->x.rows, &info));
    *workspace = (nmm_array){0};
    if (info.workspace_bytes)
        *workspace = place_output(f, NMM_U8, 1, (int64_t)info.workspace_bytes, CONTIGUOUS);
    call->workspace = workspace->data;
    call->workspace_bytes = info.workspace_bytes;
    return f->status;
}

nmm_status run_and_compare(test_fixture *f, const nmm_plan *plan, nmm_call *call,
                           const ref_product *p, const char *label, nmm_array *y) {
    nmm_array workspace, first, again;
    TRY(give_workspace(f, plan, call, &workspace));
    TRY(run_watched(f, plan, call, 1, label));
    TRY(read_operand(f, "y", &call->y, &first));
    *y = first;
    TRY(expect_reference(p, &first));
    TRY(expect_all_written(&first));
    /* Now on a used workspace, and back to back, which is when launches overlap. */
    TRY(poison_operand(f, &call->y));
    TRY(run_watched(f, plan, call, 2, label));
    TRY(read_operand(f, "y", &call->y, &again));
    TRY(expect_same_bits("on a second run", &again, &first));
    for (int i = 0; i < call->operand_count; i++)
        TRY(run_in_place(f, plan, *call, i, &first, label));
    return workspace.data ? check_margins(f, "the workspace", &workspace) : NMM_OK;
}
