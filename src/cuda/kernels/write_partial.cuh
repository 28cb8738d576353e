/* Writer: split-K without clusters. Each CTA's totals go to the workspace, and a second kernel adds
 * them in order, which needs no atomics and no zeroed memory. */
#pragma once
#include "cuda/kernels/write_plain.cuh"

REQUIRE(!IS_GATED);

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &,
                       total totals[STRIPS][STRIP_SUMS]) {
    total *partials = (total *)p.partial_sums + (int64_t)blockIdx.y * p.m * p.n;
    EACH(strip, STRIPS)
        EACH(i, STRIP_SUMS) {
            position at = position_of(p, e.t, e.warp, strip, i);
            if (at.inside) partials[(int64_t)at.m * p.n + at.n] = totals[strip][i];
        }
}

/* The grid is [blocks of columns, CTAs that walk the rows]. */
extern "C" __global__ void reduce_split_k(const __grid_constant__ product_arguments p) {
    await_previous_kernel();
    start_next_kernel();
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    float factor =
        unlift(table_lift(p.weight.table), scale_lift(request_max_scale(p, p.weight, n)));
    if (n >= p.n) return;
    column_terms column = receive_column(p, request_column(p, {p.weight}, n), factor);
    for (int m = blockIdx.y; m < p.m; m += gridDim.y) {
        const total *partials = (const total *)p.partial_sums + (int64_t)m * p.n + n;
        float x_scale = X_SCALE_IN_EPILOGUE
                            ? receive_float(request_element(p.by_role[ROLE_X_SCALES], m, 0),
                                            p.by_role[ROLE_X_SCALES].dtype)
                            : 0;
        total sum = EMPTY_SUM;
        EACH(i, MAX_SPLIT_K) sum += i < p.split_k ? partials[(int64_t)i * p.m * p.n] : EMPTY_SUM;
        store_float(p.y.data, Y_DTYPE, m * p.y.row_stride + n,
                    output_value(p, {m, n, true}, linear_value(sum, x_scale, column), 0));
    }
}
