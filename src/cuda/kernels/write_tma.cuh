/* Writer: each warpgroup transposes its strips into swizzle tiles, for TMA. */
#pragma once
#include "cuda/kernels/output_stages.cuh"

INLINE void fill_swizzle_tile(const product_arguments &p, const epilogue &e, int strip,
                              const total totals[STRIPS][STRIP_SUMS], uint32_t start) {
    int lane = lane_id();
    uint32_t at =
        start + swizzled_offset(lane / 16 * 8 + lane % 8, e.warp.first_row / 8 + lane / 8 % 2);
    EACH(two, STRIP_ACC_FRAGMENTS / 2) {
        if (16 * two >= e.rows) break;
        uint32_t pairs[4];
        EACH(i, 2) {
            float values[4];
            output_values(p, e, strip, 2 * two + i, totals, values);
            EACH(row, 2)
                pairs[2 * i + row] = round_pair(Y_DTYPE, values[2 * row], values[2 * row + 1]);
        }
        store_4_matrices_transposed(at + two * 16 * SWIZZLE_BYTES, pairs);
    }
}

/* Each warp takes a quarter of the rows. */
INLINE void copy_out(const product_arguments &p, const epilogue &e, int strip, uint32_t start) {
    sync_warpgroup(e.warp);
    copy_rows_out(p, e.t, e.warp.first_row / 16 * (TILE_M / 4), TILE_M / 4,
                  strip_column(p, e.t, e.warp, strip) - e.warp.first_row, start);
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &c,
                       total totals[STRIPS][STRIP_SUMS]) {
    int passed = 0;
    await_full(c);
    EACH(strip, OUTPUT_STRIPS) {
        int turn = turn_of(e.warp.warpgroup_n, strip);
        for (; passed < turn / BLOCKS_AT_ONCE; passed++) pass_on_stage(p, c), await_full(c);
        uint32_t start = stage_offset(c) + turn % BLOCKS_AT_ONCE * SWIZZLE_TILE_BYTES;
        fill_swizzle_tile(p, e, strip, totals, start);
        if (!tma_stores(p, e.t) && !sits_out(e.t, e.warp)) copy_out(p, e, strip, start);
    }
    pass_on_stage(p, c);
    for (; passed < OUTPUT_STAGES - 1; passed++) await_full(c), pass_on_stage(p, c);
}
