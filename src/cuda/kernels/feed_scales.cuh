/* Feeder: where X has a scale for each block of K, a warp puts them in each stage, as fp32.
 * They may have any dtype and strides, so no bulk copy can. */
#pragma once
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/side_values.cuh"

/* A load takes longer than a stage's MMAs, so the warp waits only for scales that it must widen. */
INLINE void feed_stage(const product_arguments &p, cursor c, tile t, int block) {
    const side_array &scales = p.by_role[ROLE_X_SCALES];
    bool is_wide = scales.dtype == DTYPE_F32;
    await_empty(c);
    EACH(b, STAGE_BLOCKS)
        EACH(i, LANE_SCALES) {
            uint32_t row = 32 * i + lane_id(), to = stage_offset(c) + stage_x_scales(b) + 4 * row;
            if (row >= TILE_M) continue;
            const uint8_t *from =
                element_at(scales, min(t.m + row, t.end_m - 1), min(block + b, p.col_blocks - 1));
            if (is_wide) copy_word(to, from);
            else *(float *)(shared + to) = receive_float(request_half(from), scales.dtype);
        }
    if (is_wide) arrive_after_copies(c);
    else barrier_arrive(full_barrier(c.stage));
}
