#include "cli/measure.h"

#include <stdlib.h>

#include "base/sort.h"
#include "format/format.h"
#include "support/watchdog.h"

#define SAMPLED_COLS 48
#define MOST_BATCHES 7
#define MOST_GRAPH_NODES 256 /* a longer graph is slow to build */

nmm_problem without_pass(const nmm_problem *whole, uint32_t flags) {
    nmm_problem alone = *whole;
    nmm_dtype codes = x_codes_under(&whole->format, flags);
    /* Widening int4 to bytes is the pass's work too. */
    if (codes) alone.x_dtype = codes == NMM_I4 ? NMM_I8 : codes;
    else alone.format.hadamard = 0;
    return alone;
}

bool has_pass(const nmm_problem *whole, uint32_t flags) {
    return x_codes_under(&whole->format, flags) || whole->format.hadamard;
}

nmm_status load_reference_weight(buffers *b, const ref_weight *period, int64_t n) {
    nmm_format format = period->format;
    format.n = n;
    nmm_plain plain = callers_plain(period);
    plain.byte_codes = 1;
    return load_packed_weight(b, &format, &plain);
}

static bool agrees(const referee *self, const view *got) {
    nmm_array rows = {got->data, (nmm_dtype)got->dtype, got->rows, got->cols, got->cols, 1, {0}};
    for (int i = 0; i < self->row_count; i++) observe_row(self->knowledge, i, &rows, i);
    return judge(self->knowledge) == NMM_OK;
}

static nmm_status load_reference_operands(timing_fixture *t, const ref_weight *period,
                                          const problem *p) {
    ref_weight weight = *period;
    weight.format.hadamard = p->format.hadamard;
    ref_follow_flags(&weight, p->operation.flags);
    ref_product product = new_product(&weight, p, is_gpu(t->buffers.device));
    generator g = {(uint64_t)p->m};
    random_operands(&g, &product, p, smaller(p->m, X_PERIOD), (nmm_dtype[ROLES]){0}, ANY_VALUES);
    expectation *e = temporary(1, sizeof *e);
    *e = expect_product(&product, MOST_CHECKED_ROWS, SAMPLED_COLS);
    referee reference = {.row_count = (int)e->row_count, .agrees = agrees, .knowledge = e};
    memcpy(reference.rows, e->rows, (size_t)e->row_count * sizeof *e->rows);
    return load_operands(t, p, &product.x, product.by_role, reference);
}

/* Of several batches, which are sized from the time of a single run. */
static nmm_status median_time(buffers *b, timed_run run, void *argument, double once,
                              double *microseconds) {
    bool gpu = is_gpu(b->device), replays = gpu && b->weight_copies <= MOST_GRAPH_NODES;
    double aim = gpu ? 1000 : 10000, times[MOST_BATCHES];
    int64_t runs = (int64_t)fmin(ceil(aim / fmax(once, 1)), MOST_GRAPH_NODES);
    /* A graph replays the copies that it captured, so it must hold them all. */
    if (replays) runs = round_up(runs, b->weight_copies);
    int count = once > 10 * aim || gpu != replays ? 3 : once > aim ? 5 : MOST_BATCHES;
    timed_batch batches[MOST_BATCHES + 1]; /* the first warms up */
    for (int i = 0; i <= count; i++) batches[i] = (timed_batch){(int)runs, replays && i > 0, 0};
    TRY(b->device->backend->time_batches(b->device, run, argument, batches, count + 1));
    for (int i = 0; i < count; i++) times[i] = batches[i + 1].microseconds;
    sort_doubles(times, count);
    *microseconds = times[count / 2];
    return NMM_OK;
}

static nmm_status check_then_time(timing_fixture *t, runner *r, double *microseconds) {
    TRY(check_runner(t, r));
    if (!r->kernel) return NMM_OK;
    return median_time(&t->buffers, run_solo, &(solo){t, r}, without_launch(r->microseconds),
                       microseconds);
}

nmm_status measure_product(timing_fixture *t, const ref_weight *period, const problem *p,
                           const config *chosen, double *microseconds) {
    char label[LABEL_BYTES];
    text words = text_in(label, sizeof label);
    append(&words, "%s at M=%" PRId64 " on ", chosen->name, p->m);
    append_problem(&words, p);
    *microseconds = NAN;
    TRY(load_reference_operands(t, period, p));
    runner r = {.config = *chosen};
    nmm_status status = compile_runner(t->buffers.device, p, &r);
    if (r.kernel) {
        watch_begin(label, 1);
        status = check_then_time(t, &r, microseconds);
        watch_end();
        free(r.kernel);
    }
    if (isnan(*microseconds))
        printf("FAILED %s\n  %s\n", label, *r.fault ? r.fault : nmm_last_error());
    return status;
}

typedef struct dense_run {
    buffers *buffers;
    baseline *baseline;
    shape size;
} dense_run;

static nmm_status run_dense(void *argument, int index, void *stream) {
    (void)index;
    const dense_run *r = argument;
    buffers *b = r->buffers;
    return baseline_run(r->baseline, r->size, b->of[X].data, next_weight(b), b->of[Y].data, stream);
}

nmm_status measure_baseline(buffers *b, baseline *dense, shape size, double *microseconds) {
    generator g = {(uint64_t)size.m};
    nmm_array x = random_floats(&g, baseline_dtype(dense), smaller(size.m, X_PERIOD), size.k,
                                ANY_VALUES),
              placed;
    TRY(repeat_rows(b, X, &x, size.m, &placed));
    TRY(reserve_buffer(b, Y, elements_bytes(x.dtype, size.m * size.n)));
    dense_run r = {b, dense, size};
    timed_batch once[] = {{.runs = 1}, {.runs = 1}}; /* the first sets the library up */
    TRY(b->device->backend->time_batches(b->device, run_dense, &r, once, COUNT_OF(once)));
    return median_time(b, run_dense, &r, once[1].microseconds, microseconds);
}
