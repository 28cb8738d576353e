/* Writer: for the totals of sum_unswapped.cuh. Each warp fills its 16 rows of every swizzle tile.
 */
#pragma once
#include "cuda/kernels/output_stages.cuh"

/* A warp holds the terms of a block's columns spread over its lanes, two to each. */
typedef struct lane_columns {
    requested_column of_blocks[TILE_BLOCKS][2];
} lane_columns;

INLINE lane_columns request_lane_columns(const product_arguments &p, tile t) {
    lane_columns columns;
    EACH(block, TILE_BLOCKS)
        EACH(i, 2) {
            int n = row_of_blocks(p, t, block) * BLOCK_ROWS + 2 * lane_id() + i;
            columns.of_blocks[block][i] = request_column(p, t, n);
        }
    return columns;
}

/* The thread's two rows of the block's columns 8 * j and on, rounded. `pairs` brings the residual,
 * if that is `staged`. */
INLINE void output_pairs(const product_arguments &p, tile t, int block, int j,
                         const column_terms terms[2][2], total totals[STRIPS][STRIP_SUMS],
                         uint32_t pairs[2], bool staged) {
    int lane = lane_id();
    float values[4];
    EACH(i, 4) {
        float linear[2] = {};
        EACH(half, 1 + IS_GATED) {
            column_terms c = terms[half][i % 2];
            c.bias = __shfl_sync(ALL_LANES, c.bias, 4 * j + lane % 4);
            linear[half] = linear_value(block_totals(totals, block + half)[4 * j + i], 1, c);
        }
        int m = t.m + warp_first_m() + lane / 4 + i / 2 * 8;
        int n = row_of_blocks(p, t, block) * BLOCK_ROWS + 8 * j + lane % 4 * 2 + i % 2;
        position at = {m, n, m < t.end_m && n < output_cols(p)};
        values[i] = output_value(p, at, linear[0], linear[1], staged ? pairs : nullptr, i);
    }
    EACH(row, 2) pairs[row] = round_pair(Y_DTYPE, values[2 * row], values[2 * row + 1]);
}

INLINE void fill_rows(const product_arguments &p, tile t, int block, const column_terms terms[2][2],
                      total totals[STRIPS][STRIP_SUMS], uint32_t start, bool staged) {
    int lane = lane_id();
    EACH(two, BLOCK_ROWS / 16) {
        uint32_t at = start + swizzled_offset(warp_first_m() + lane % 16, 2 * two + lane / 16);
        uint32_t pairs[4];
        if (staged) load_4_matrices(pairs, at);
        EACH(i, 2) output_pairs(p, t, block, 2 * two + i, terms, totals, pairs + 2 * i, staged);
        store_4_matrices(at, pairs);
    }
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &c,
                       total totals[STRIPS][STRIP_SUMS]) {
    lane_columns columns = request_lane_columns(p, e.t);
    EACH(turn, OUTPUT_BLOCKS) {
        if (turn % BLOCKS_AT_ONCE == 0) await_full(c);
        int block = block_of_turn(turn);
        uint32_t start = stage_offset(c) + turn % BLOCKS_AT_ONCE * SWIZZLE_TILE_BYTES;
        column_terms terms[2][2];
        EACH(half, 1 + IS_GATED)
            EACH(i, 2) terms[half][i] = receive_column(p, columns.of_blocks[block + half][i], 1);
        if (stages_residual(p)) fill_rows(p, e.t, block, terms, totals, start, true);
        else fill_rows(p, e.t, block, terms, totals, start, false);
        __syncwarp();
        if (!tma_stores(p, e.t) && block < e.t.blocks) {
            copy_rows_out(p, e.t, warp_first_m(), 16, row_of_blocks(p, e.t, block) * BLOCK_ROWS,
                          start);
        }
        if ((turn + 1) % BLOCKS_AT_ONCE == 0 || turn + 1 == OUTPUT_BLOCKS) pass_on_stage(p, c);
    }
}
