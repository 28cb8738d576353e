/* Writer: K is split without clusters. Each part's totals go to the workspace, and a second kernel
 * adds them in order, which needs no atomics and no zeroed memory. */
#pragma once
#include "cuda/kernels/write_plain.cuh"

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &,
                       total totals[STRIPS][STRIP_SUMS]) {
    total *part = (total *)p.partial_sums + (int64_t)blockIdx.y * p.m * p.n;
    EACH(strip, STRIPS)
        EACH(i, STRIP_SUMS) {
            int m = e.t.m + i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
            int n = strip_column(e.t, e.s, strip) + lane_id() / 4 + i / 2 % 2 * 8;
            if (m < p.m && n < p.n) part[(int64_t)m * p.n + n] = totals[strip][i];
        }
}

/* The grid is [blocks of columns, CTAs that walk the rows]. */
extern "C" __global__ void add_parts(const __grid_constant__ product_arguments p) {
    await_previous_kernel();
    start_next_kernel();
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= p.n) return;
    column_terms column = receive_column(p, request_column(p, n));
    for (int m = blockIdx.y; m < p.m; m += gridDim.y) {
        const total *parts = (const total *)p.partial_sums + (int64_t)m * p.n + n;
        float x_scale =
            SCALES_ROWS ? receive_float(request_element(p.x_scales, m, 0), p.x_scales.dtype) : 0;
        total sum = 0;
        EACH(part, MAX_PARTS) sum += part < p.parts ? parts[(int64_t)part * p.m * p.n] : 0;
        store_float(p.y.data, Y_DTYPE, m * p.y.row_stride + n, output_value(sum, x_scale, column));
    }
}
