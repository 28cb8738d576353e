#include "tune/timing_fixture.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "core/check.h"
#include "core/interrupt.h"
#include "core/memory.h"

#define NOT_A_NUMBER 0xFF /* as bytes of any floating-point type */
#define LAUNCH_MICROSECONDS 6.0
#define SHORTEST_RUN_MICROSECONDS 2.5

timing_fixture new_timing_fixture(nmm_context *device) {
    return (timing_fixture){.buffers = {device, .cache_bytes = device->device.cache_bytes}};
}

/* Each row goes to an expert at random, as in a model whose router is balanced. */
static nmm_status load_ends(timing_fixture *t, const problem *p) {
    int32_t ends[MAX_EXPERTS] = {0}, experts = p->layout.experts;
    generator g = {(uint64_t)p->m};
    for (int64_t row = 0; row < p->m; row++) ends[random_below(&g, experts)]++;
    for (int e = 1; e < experts; e++) ends[e] += ends[e - 1];
    nmm_array given = {ends, NMM_I32, .rows = 1, .cols = experts, .row_stride = experts}, placed;
    TRY(repeat_rows(&t->buffers, BY_ROLE + NMM_ENDS, &given, 1, &placed));
    t->operands.by_role[NMM_ENDS] = view_of(&placed);
    return NMM_OK;
}

nmm_status load_operands(timing_fixture *t, const problem *p, const nmm_array *x,
                         const nmm_array by_role[ROLES], referee judge) {
    buffers *b = &t->buffers;
    operands *o = &t->operands;
    t->problem = *p;
    t->referee = judge;
    nmm_array placed;
    TRY(repeat_rows(b, X, x, p->m, &placed));
    o->x = view_of(&placed);
    if (p->m == 1) o->x.row_stride = round_up(o->x.row_stride, 32); /* a lone row needs no copy */
    EACH_ROLE(role) {
        int64_t rows = axis_size(operand_rules[role].rows, p, p->m);
        TRY(repeat_rows(b, BY_ROLE + role, &by_role[role], rows, &placed));
        o->by_role[role] = placed.data ? view_of(&placed) : (view){0};
    }
    TRY(reserve_buffer(b, Y, (size_t)(p->m * p->y_cols * dtype_bits((int)p->y_dtype) / 8)));
    o->y = dense_view(b->of[Y].data, (int)p->y_dtype, p->m, p->y_cols);
    return p->layout.experts ? load_ends(t, p) : NMM_OK;
}

static void disqualify(runner *r) {
    (void)snprintf(r->fault, sizeof r->fault, "%s", nmm_last_error());
    free(r->kernel);
    r->kernel = NULL;
}

nmm_status compile_runner(nmm_context *device, const problem *p, runner *r) {
    nmm_status status = device->backend->compile(device, p, &r->config, &r->kernel);
    if (status != NMM_OK) disqualify(r);
    return status == NMM_COMPILE_FAILED ? NMM_OK : status;
}

nmm_status start_runner(timing_fixture *t, const runner *r, void *stream) {
    nmm_context *device = t->buffers.device;
    TRY(check_interrupt(device));
    operands o = t->operands;
    o.weight = next_weight(&t->buffers);
    o.workspace = t->buffers.of[WORKSPACE].data;
    o.stream = stream;
    return device->backend->launch(device, r->kernel, &o);
}

nmm_status run_solo(void *argument, int batch, void *stream) {
    (void)batch;
    const solo *s = argument;
    return start_runner(s->fixture, s->runner, stream);
}

double without_launch(double microseconds) {
    return fmax(microseconds - LAUNCH_MICROSECONDS,
                fmax(microseconds / 2, SHORTEST_RUN_MICROSECONDS));
}

static view row_of(const view *v, int64_t row) {
    return dense_view(view_address(v, row, 0), v->dtype, 1, v->cols);
}

static nmm_status run_and_fetch(timing_fixture *t, runner *r, const view *got) {
    nmm_context *device = t->buffers.device;
    const view *y = &t->operands.y;
    size_t row_bytes = (size_t)(y->cols * dtype_bits(y->dtype) / 8);
    for (int i = 0; i < got->rows; i++)
        TRY(device->backend->fill(device, view_address(y, t->referee.rows[i], 0), NOT_A_NUMBER,
                                  row_bytes, NULL));
    timed_batch once = {.runs = 1};
    TRY(device->backend->time_batches(device, run_solo, &(solo){t, r}, &once, 1));
    r->microseconds = once.microseconds;
    for (int i = 0; i < got->rows; i++) {
        view to = row_of(got, i), from = row_of(y, t->referee.rows[i]);
        TRY(copy_view(device, &to, &from, NULL));
    }
    return nmm_synchronize(device, NULL);
}

nmm_status check_runner(timing_fixture *t, runner *r) {
    nmm_context *device = t->buffers.device;
    const view *y = &t->operands.y;
    TRY(reserve_buffer(&t->buffers, WORKSPACE,
                       device->backend->workspace_bytes(r->kernel, y->rows)));
    void *fetched = malloc((size_t)(t->referee.row_count * y->cols) * sizeof(float));
    if (!fetched) return NO_MEMORY("a check");
    view got = dense_view(fetched, y->dtype, t->referee.row_count, y->cols);
    if (t->watch) t->watch(r->config.name);
    nmm_status status = run_and_fetch(t, r, &got);
    if (t->watch) t->watch(NULL);
    if (status == NMM_OK && !t->referee.agrees(&t->referee, &got)) disqualify(r);
    free(fetched);
    if (status != NMM_DEVICE_FAILED) return status;
    /* A launch that the device refuses leaves it usable, unlike a fault inside a kernel. */
    disqualify(r);
    if (nmm_synchronize(device, NULL) == NMM_OK) return NMM_OK;
    return FAIL(status, "%s: %s", r->config.name, r->fault);
}
