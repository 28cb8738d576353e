/* Feeder: where X has a scale for each block of K, a warp puts them in each stage, as fp32.
 * They may have any dtype and strides, so no bulk copy can. */
#pragma once
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/side_values.cuh"

/* Calls `copy` with the place in the stage and the address of each of the lane's scales. */
template <typename function>
INLINE void each_scale(const product_arguments &p, cursor c, tile t, int block, function copy) {
    EACH(b, STAGE_BLOCKS)
        EACH(i, LANE_SCALES) {
            uint32_t row = 32 * i + lane_id();
            if (TILE_M % 32 && row >= TILE_M) continue;
            copy(stage_offset(c) + stage_x_scales(b) + 4 * row,
                 element_at(p.by_role[ROLE_X_SCALES], min(t.m + row, t.end_m - 1),
                            b ? min(block + b, p.col_blocks - 1) : block));
        }
}

/* A load takes longer than a stage's MMAs, so the warp waits only for scales that it must widen.
 * Its instructions delay the MMAs, so the two ways share none. */
INLINE void feed_stage(const product_arguments &p, cursor c, tile t, int block) {
    int dtype = p.by_role[ROLE_X_SCALES].dtype;
    await_empty(c);
    if (dtype == DTYPE_F32) {
        each_scale(p, c, t, block, copy_word);
        return arrive_after_copies(c);
    }
    each_scale(p, c, t, block, [&](uint32_t to, const uint8_t *from) {
        *(float *)(shared + to) = receive_float(request_half(from), dtype);
    });
    barrier_arrive(full_barrier(c.stage));
}
