/* Writer: each warpgroup transposes its strips into swizzle tiles, for TMA. */
#pragma once
#include "cuda/kernels/output_stages.cuh"

#define FRAGMENTS_AT_ONCE (4 / THREAD_COLS) /* that make four matrices */
#define BLOCK_WARPS (STRADDLES ? 8 : 4)     /* that fill one swizzle tile */
REQUIRE(STRIP_ACC_FRAGMENTS % FRAGMENTS_AT_ONCE == 0);

INLINE void fill_swizzle_tile(const product_arguments &p, const epilogue &e, int strip,
                              const total totals[STRIPS][STRIP_SUMS], uint32_t start, bool staged) {
    int lane = lane_id(), matrix = lane / 8;
    uint32_t first = start + swizzled_offset(matrix / THREAD_COLS * 8 + lane % 8,
                                             e.warp.first_row / 8 + matrix % THREAD_COLS);
    EACH(round, STRIP_ACC_FRAGMENTS / FRAGMENTS_AT_ONCE) {
        int j = round * FRAGMENTS_AT_ONCE;
        if (8 * j >= e.rows) break;
        uint32_t at = first + 8 * j * SWIZZLE_BYTES, pairs[4];
        if (staged) load_4_matrices_transposed(pairs, at);
        EACH(i, FRAGMENTS_AT_ONCE) {
            float values[2 * THREAD_COLS];
            uint32_t *own = pairs + i * THREAD_COLS;
            output_values(p, e, strip, j + i, totals, values, staged ? own : nullptr);
            EACH(col, THREAD_COLS)
                own[col] = round_pair(Y_DTYPE, values[2 * col], values[2 * col + 1]);
        }
        store_4_matrices_transposed(at, pairs);
    }
}

/* Each warp takes an equal share of the rows. */
INLINE void copy_out(const product_arguments &p, const epilogue &e, int strip, uint32_t start) {
    if (STRADDLES) sync_consumers();
    else sync_warpgroup(e.warp);
    int rows = TILE_M / BLOCK_WARPS;
    copy_rows_out(p, e.t, e.warp.first_row / (8 * THREAD_COLS) * rows, rows,
                  strip_column(p, e.t, e.warp, strip) - e.warp.first_row, start);
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &c,
                       total totals[STRIPS][STRIP_SUMS]) {
    int passed = 0;
    await_full(c);
    EACH(strip, OUTPUT_STRIPS) {
        int turn = STRADDLES ? 0 : turn_of(e.warp.warpgroup_n, strip);
        for (; passed < turn / BLOCKS_AT_ONCE; passed++) pass_on_stage(p, c), await_full(c);
        uint32_t start = stage_offset(c) + turn % BLOCKS_AT_ONCE * SWIZZLE_TILE_BYTES;
        if (stages_residual(p)) fill_swizzle_tile(p, e, strip, totals, start, true);
        else fill_swizzle_tile(p, e, strip, totals, start, false);
        if (!tma_stores(p, e.t) && !sits_out(e.t, e.warp)) copy_out(p, e, strip, start);
    }
    pass_on_stage(p, c);
    for (; passed < OUTPUT_STAGES - 1; passed++) await_full(c), pass_on_stage(p, c);
}
