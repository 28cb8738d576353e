/* Spreads the work on rows and on weights over threads. */
#include "core/parallel.h"
#include "cpu/cpu.h"

#define BATCH_ELEMENTS 32768 /* enough to hide the cost of handing a batch out */

typedef struct batches {
    const kernel_set *kernels;
    const void *job;
    int64_t items, batch_items;
} batches;

static void run_batches(const nmm_context *context, const void *job, int64_t items,
                        int64_t item_elements, parallel_item run) {
    if (!items) return;
    batches b = {kernels_of(context), job, items,
                 ceil_div(BATCH_ELEMENTS, larger(item_elements, 1))};
    int64_t count = ceil_div(items, b.batch_items);
    parallel_run(context, (int)smaller(parallel_threads(context), count), count, run, &b);
}

static void run_rows(void *argument, int64_t batch, int worker) {
    (void)worker;
    const batches *b = argument;
    int64_t first = batch * b->batch_items, end = smaller(first + b->batch_items, b->items);
    for (int64_t row = first; row < end; row++) b->kernels->run_row(b->job, row);
}

static void run_weight_items(void *argument, int64_t batch, int worker) {
    (void)worker;
    const batches *b = argument;
    int64_t first = batch * b->batch_items;
    b->kernels->run_weight_items(b->job, first, smaller(first + b->batch_items, b->items));
}

nmm_status cpu_run_rows_job(nmm_context *context, const rows_job *job, void *stream) {
    (void)stream;
    run_batches(context, job, job->from.rows, job->from.cols, run_rows);
    return NMM_OK;
}

nmm_status cpu_run_weight_job(nmm_context *context, const weight_job *job, void *stream) {
    (void)stream;
    weight_job alone = *job;
    alone.team = 1;
    int64_t items = weight_job_items(job);
    int64_t elements = job->task == TASK_FIND_FAULT ? job->dense.rows * job->dense.cols
                                                    : job->rows * job->layout.k;
    run_batches(context, &alone, items, elements / larger(items, 1), run_weight_items);
    return NMM_OK;
}
