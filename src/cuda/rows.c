#include "cuda/rows.h"

#include "core/check.h"

#define MAX_SHARED_ROW_BYTES (96 << 10) /* what every supported card has */
#define THREADS_PER_SM 512              /* enough to hide the latency of memory */
#define CTA_THREADS 256                 /* short rows share a CTA, since an SM starts CTAs slowly */

nmm_status load_rows_kernel(nmm_context *context, const rows_kind *kind, int64_t cols,
                            rows_kernel *k) {
    const target *t = &gpu_of(context)->target;
    bool rotates_row = kind->hadamard > WARP_COLS, fits = cols * 4 <= MAX_SHARED_ROW_BYTES;
    *k = (rows_kernel){.cols = cols,
                       .shared_bytes = rotates_row && fits ? (int)cols * 4 : 0,
                       .spilled_rows = rotates_row && !fits ? t->sms : 0};
    char recipe[RECIPE_BYTES];
    rows_recipe(t, kind, recipe);
    TRY(load_function(context, recipe, "rows", rotates_row ? MAX_SHARED_ROW_BYTES : 0,
                      &k->function));
    if (rotates_row || kind->gathers || kind->scatters || kind->scales_last) return NMM_OK;
    static const char *const names[HELD_KERNELS] = {"held_rows", "held_words", "held_elements"};
    for (int i = 0; i < HELD_KERNELS; i++)
        TRY(load_function(context, recipe, names[i], 0, &k->held[i]));
    return NMM_OK;
}

size_t rows_scratch_bytes(const rows_kernel *k, int64_t rows) {
    return (size_t)(smaller(rows, k->spilled_rows) * k->cols) * sizeof(float);
}

/* With SMs to spare, several CTAs hold each row, and each quantizes one of its threads' octets. */
static bool shares_rows(const gpu *g, const rows_kernel *k, int64_t rows) {
    return k->held[HELD_ROWS] && rows * HELD_OCTETS <= g->target.sms;
}

/* Few rows get a thread for each octet. Many get fewer, which then have more loads under way. */
static int threads_for(const gpu *g, const rows_kernel *k, int64_t rows) {
    int64_t octets = ceil_div(k->cols, 8);
    int64_t to_fill = shares_rows(g, k, rows)
                          ? CTA_THREADS
                          : ceil_div((int64_t)g->target.sms * THREADS_PER_SM, rows);
    int64_t most =
        smaller(MAX_ROW_THREADS, round_up(larger(to_fill, ceil_div(octets, HELD_OCTETS)), 32));
    return (int)round_up(ceil_div(octets, ceil_div(octets, most)), 32);
}

static bool has_whole_octets(const view *v) {
    return v->cols % 8 == 0 && row_alignment(v, v->cols) >= smaller(dtype_bits(v->dtype), 16);
}

static void *function_for(const rows_kernel *k, const rows_job *job, int threads) {
    int alignment = row_alignment(&job->from, job->from.cols);
    bool fits = k->cols <= 8L * HELD_OCTETS * threads;
    if (!k->held[HELD_ROWS] || !fits || !alignment || !has_whole_octets(&job->to))
        return k->function;
    if (has_whole_octets(&job->from)) return k->held[HELD_ROWS];
    return k->held[alignment >= 4 ? HELD_WORDS : HELD_ELEMENTS];
}

nmm_status launch_rows(const gpu *g, const rows_kernel *k, const rows_job *job, void *scratch,
                       rows_timing timing, void *stream) {
    int64_t rows = job->from.rows;
    int threads = threads_for(g, k, rows);
    int64_t together = job->hadamard > WARP_COLS
                           ? 1
                           : larger(1, smaller(CTA_THREADS / threads, rows / g->target.sms));
    int64_t ctas = k->spilled_rows ? smaller(rows, k->spilled_rows) : ceil_div(rows, together);
    rows_arguments given = {*job, k->spilled_rows ? scratch : NULL, timing.starts_product};
    void *function = function_for(k, job, threads);
    bool shares = function != k->function && shares_rows(g, k, rows);
    launch_shape shape = {.grid_x = ctas,
                          .grid_y = shares ? ceil_div(k->cols, 8L * threads) : 1,
                          .threads = threads,
                          .thread_rows = (int)together,
                          .shared_bytes = k->shared_bytes,
                          .overlaps = timing.overlaps};
    void *arguments[] = {&given};
    return launch_function(g, function, shape, arguments, stream);
}

nmm_status load_rows_job(nmm_context *context, const rows_job *job, rows_kernel *k) {
    rows_kind kind = {.from_dtype = job->from.dtype,
                      .to_dtype = job->to.dtype,
                      .x_codes = job->x_codes,
                      .hadamard = job->hadamard,
                      .gathers = job->gather != NULL,
                      .scatters = job->scatter != NULL,
                      .scales_first = job->first_factors != NULL,
                      .scales_last = job->last_factors != NULL,
                      .block_scales = job->scales.cols > 1};
    return load_rows_kernel(context, &kind, job->from.cols, k);
}

nmm_status gpu_run_rows_job(nmm_context *context, const rows_job *job, void *stream) {
    rows_kernel k;
    TRY(load_rows_job(context, job, &k));
    void *scratch = NULL;
    size_t bytes = rows_scratch_bytes(&k, job->from.rows);
    if (bytes) TRY(gpu_borrow(context, bytes, stream, &scratch));
    visit v;
    nmm_status status = enter_gpu(gpu_of(context), &v);
    if (status == NMM_OK)
        status =
            leave_gpu(&v, launch_rows(gpu_of(context), &k, job, scratch, (rows_timing){0}, stream));
    if (scratch) gpu_give_back(context, scratch, stream);
    return status;
}
