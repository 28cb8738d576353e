/* The activation pass on the GPU. */
#ifndef NMM_CUDA_ROWS_H
#define NMM_CUDA_ROWS_H

#include "cuda/gpu.h"
#include "cuda/kernels/arguments.h"
#include "cuda/recipes.h"

enum { HELD_ROWS, HELD_WORDS, HELD_ELEMENTS, HELD_KERNELS };

typedef struct rows_kernel {
    void *function;
    void *held[HELD_KERNELS]; /* as in kernels/rows_held.cuh; NULL for a kind that has none */
    int64_t cols;
    int shared_bytes; /* of a row that is rotated in shared memory */
    int spilled_rows; /* how many are rotated in global memory at a time, if a row is too long */
} rows_kernel;

nmm_status load_rows_kernel(nmm_context *context, const rows_kind *kind, int64_t cols,
                            rows_kernel *k);
nmm_status load_rows_job(nmm_context *context, const rows_job *job, rows_kernel *k);
size_t rows_scratch_bytes(const rows_kernel *k, int64_t rows);

typedef struct rows_timing {
    bool overlaps;       /* it may start before the stream's previous kernel ends */
    bool starts_product; /* the next kernel may start at once */
} rows_timing;

/* The GPU's context is current. */
nmm_status launch_rows(const gpu *g, const rows_kernel *k, const rows_job *job, void *scratch,
                       rows_timing timing, void *stream);

#endif
