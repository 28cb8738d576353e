/* Summer: for block FP8 in large tiles, X is the MMA's A and W is its B.
 *
 * With swapped operands a thread needs a scale of X for every second sum, and reading those takes a
 * third of shared memory's bandwidth. Here a warp holds 16 rows of X, so a thread needs two. It
 * meets the tile's blocks of W in pairs, and scales the first one's sums during the second's MMAs.
 * Only write_unswapped.cuh knows that order of the totals. */
#pragma once
#include "cuda/kernels/block.cuh"
#include "cuda/kernels/wgmma.cuh"

typedef float total;
#define BLOCK_MMA_BATCHES 1
#define BLOCK_SUMS (BLOCK_ROWS / 2) /* of a thread */

/* Number 4 * j + i lies in the thread's row i / 2, and in column 8 * j + 2 * (lane % 4) + i % 2. */
INLINE total *block_totals(total totals[STRIPS][STRIP_SUMS], int block) {
    return totals[block / WARPGROUPS_N] + block % WARPGROUPS_N * BLOCK_SUMS;
}

INLINE void add_block(mma_sum partial[BLOCK_SUMS], const float scales[2], total sums[BLOCK_SUMS]) {
    EACH(i, BLOCK_SUMS) pin_sum(partial[i]);
    EACH(i, BLOCK_SUMS) sums[i] = fmaf(partial[i], scales[i / 2 % 2], sums[i]);
    EACH(i, BLOCK_SUMS) pin_sum(sums[i]);
}

INLINE void add_mma_batch(const decoder &, const block_operands &b, int,
                          total totals[STRIPS][STRIP_SUMS]) {
    float scales[TILE_BLOCKS][2];
    EACH(block, TILE_BLOCKS) {
        /* Two blocks share a scale, unless a gate takes them from the two halves of W. */
        int owner = IS_GATED ? block : block & -2;
        float of_weights =
            load_scale(shared + b.x + stage_weights(owner) + SCALES_IN_BLOCK, W_SCALE_DTYPE, 0);
        const float *of_x = (const float *)(shared + b.x_scales) + b.lane.row;
        EACH(row, 2) scales[block][row] = of_x[8 * row] * of_weights;
    }
    uint32_t x[BLOCK_STEPS][4];
    EACH(step, BLOCK_STEPS) load_4_matrices(x[step], b.x + (b.lane.cell ^ 32 * step));
    EACH(pair, TILE_BLOCKS / 2) {
        mma_sum partials[2][BLOCK_SUMS];
        start_wgmmas();
        EACH(i, 2) {
            EACH(step, BLOCK_STEPS) {
                int cell = stage_weights(2 * pair + i) + 2 * step * CELL_STRIDE;
                wgmma(partials[i], x[step], describe_cells(b.x, cell), BLOCK_ROWS, step > 0);
            }
            commit_wgmmas();
        }
        await_wgmmas<1>();
        add_block(partials[0], scales[2 * pair], block_totals(totals, 2 * pair));
        await_wgmmas<0>();
        add_block(partials[1], scales[2 * pair + 1], block_totals(totals, 2 * pair + 1));
    }
}

INLINE void finish_totals(total[STRIPS][STRIP_SUMS], int) {}
INLINE float total_value(total sum) { return sum; }
