/* A product that is ready to launch on the GPU. */
#ifndef NMM_CUDA_PRODUCT_H
#define NMM_CUDA_PRODUCT_H

#include "cuda/rows.h"

struct kernel {
    problem problem;
    geometry geometry;
    int sms;
    void *product;
    void *fed_product;    /* with a row feeder, where dense rows of X are unaligned; may be NULL */
    void *reduce_split_k; /* with WRITE_PARTIAL */
    void *gate;           /* where the geometry gates apart */
    rows_kernel pass;     /* no function if no X of the problem needs one */
    bool always_passes;   /* else only an X that is not aligned does */
};

#define SECTION_ALIGNMENT 128 /* a cache line */

/* Where a launch keeps things in its workspace, as byte offsets. */
typedef struct workspace_map {
    int64_t x_cols; /* of X after the pass, with its padding */
    size_t x, x_scales, rotated, partial_sums, gate_sums, bytes;
} workspace_map;

workspace_map map_workspace(const kernel *k, int64_t m);

/* The activation pass that feeds a kernel's MMA. */
rows_kind pass_kind(const problem *p, int mma_dtype);

#endif
