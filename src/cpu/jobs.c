/* Spreads the work on rows and on weights over threads. */
#include "core/parallel.h"
#include "cpu/cpu.h"

#define BATCH_ELEMENTS 32768 /* enough to hide the cost of handing a batch out */
#define BATCH_WEIGHT_ROWS 8  /* so that threads seldom write to one line of cells */

/* One of the two kinds of job, with the function that does a range of its items. */
typedef struct batches {
    const rows_job *rows;
    const weight_job *weight;
    void (*run_rows)(const rows_job *job, int64_t first, int64_t end);
    void (*run_weight)(const weight_job *job, int64_t first, int64_t end);
    int64_t items, batch_items;
} batches;

static void run_batch(void *argument, int64_t batch, int worker) {
    (void)worker;
    const batches *b = argument;
    int64_t first = batch * b->batch_items, end = smaller(first + b->batch_items, b->items);
    if (b->rows) b->run_rows(b->rows, first, end);
    else b->run_weight(b->weight, first, end);
}

/* A batch is a multiple of `step` items. */
static nmm_status run_batches(const nmm_context *context, batches b, int64_t elements,
                              int64_t step) {
    if (!b.items || !elements) return NMM_OK;
    b.batch_items = round_up(ceil_div(BATCH_ELEMENTS, ceil_div(elements, b.items)), step);
    return parallel_run(context, parallel_threads(context), ceil_div(b.items, b.batch_items),
                        run_batch, &b);
}

nmm_status cpu_run_rows_job(nmm_context *context, const rows_job *job, void *stream) {
    (void)stream;
    batches b = {.rows = job, .run_rows = kernels_of(context)->run_rows, .items = job->from.rows};
    return run_batches(context, b, job->from.rows * job->from.cols, 1);
}

nmm_status cpu_run_on_rows(nmm_context *context, const view *output, parallel_item run,
                           void *argument) {
    int64_t workers = ceil_div(output->rows * output->cols, BATCH_ELEMENTS);
    if (workers > 1) workers = smaller(workers, parallel_threads(context));
    return parallel_run(context, (int)workers, output->rows, run, argument);
}

/* The vector code reads bytes in runs, and knows neither FP4 nor GGUF's own types. */
static bool suits_vectors(const view *v) {
    return !v->data || dtype_is_float(v->dtype) ||
           (dtype_bits(v->dtype) == 8 && v->col_stride == 1);
}

nmm_status cpu_run_weight_job(nmm_context *context, const weight_job *job, void *stream) {
    (void)stream;
    bool rounds = job->task == TASK_ROUND_COLUMNS, scans = rounds || job->task == TASK_FIND_FAULT;
    int64_t rows = scans ? job->dense.rows : job->rows;
    int64_t elements = rows * (scans ? job->dense.cols : job->layout.k);
    batches b = {.weight = job, .run_weight = kernels_of(context)->run_weight_rows};
    if (b.run_weight && !rounds && !job->layout.is_e2m1 && !job->layout.is_sparse &&
        has_quantizer(&job->layout) && suits_vectors(&job->dense) && suits_vectors(&job->codes)) {
        b.items = job->task == TASK_PACK ? round_up(rows, BLOCK_ROWS) : rows;
        /* A search takes long over one row, and writes no cells. */
        return run_batches(context, b, elements,
                           job->task == TASK_CHOOSE_SCALES ? 1 : BATCH_WEIGHT_ROWS);
    }
    b.run_weight = run_portable_items;
    b.items = weight_job_items(job);
    return run_batches(context, b, elements, 1);
}
