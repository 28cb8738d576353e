/* Summer: for block FP8 in large tiles, X is the MMA's A and W is its B.
 *
 * With swapped operands a thread needs a scale of X for every second sum, and reading those takes a
 * third of shared memory's bandwidth. Here a warp holds 16 rows of X, so a thread needs two. It
 * meets each of the tile's blocks of W in turn, and scales one's sums during the next one's MMAs.
 * Only write_unswapped.cuh knows that order of the totals. */
#pragma once
#include "cuda/kernels/block.cuh"
#include "cuda/kernels/wgmma.cuh"

typedef float total;
#define BLOCK_MMA_BATCHES 1
#define BLOCK_SUMS (BLOCK_ROWS / 2) /* of a thread */

/* The first of the warp's rows in the tile. */
INLINE int warp_first_m() { return threadIdx.x / 32 * 16; }

/* Number 4 * j + i lies in the thread's row i / 2, and in column 8 * j + 2 * (lane % 4) + i % 2. */
INLINE total *block_totals(total totals[STRIPS][STRIP_SUMS], int block) {
    return totals[block / WARPGROUPS_N] + block % WARPGROUPS_N * BLOCK_SUMS;
}

INLINE void add_mma_batch(const decoder &, const block_operands &b, int,
                          total totals[STRIPS][STRIP_SUMS]) {
    int lane = lane_id();
    float scales[TILE_BLOCKS][2];
    EACH(block, TILE_BLOCKS) {
        /* Two blocks share a scale, unless a gate takes them from the two halves of W. */
        int owner = IS_GATED ? block : block & -2;
        float of_weights =
            load_scale(shared + b.x + stage_weights(owner) + SCALES_IN_BLOCK, W_SCALE_DTYPE, 0);
        const float *of_x = (const float *)(shared + b.x_scales) + warp_first_m() + lane / 4;
        EACH(row, 2) scales[block][row] = of_x[8 * row] * of_weights;
    }
    uint32_t x[BLOCK_STEPS][4];
    EACH(step, BLOCK_STEPS) {
        load_4_matrices(x[step],
                        b.x + swizzled_offset(warp_first_m() + lane % 16, 2 * step + lane / 16));
    }
    mma_sum partials[2][BLOCK_SUMS];
    EACH(block, TILE_BLOCKS + 1) {
        if (block < TILE_BLOCKS) {
            start_wgmmas();
            EACH(step, BLOCK_STEPS) {
                uint64_t w = describe_cells(b.x, stage_weights(block) + 2 * step * CELL_STRIDE);
                wgmma(partials[block % 2], x[step], w, BLOCK_ROWS, step > 0);
            }
            commit_wgmmas();
        }
        if (block == 0) continue;
        if (block < TILE_BLOCKS) await_wgmmas<1>();
        else await_wgmmas<0>();
        mma_sum *done = partials[(block - 1) % 2];
        total *sums = block_totals(totals, block - 1);
        EACH(i, BLOCK_SUMS) pin_sum(done[i]);
        EACH(i, BLOCK_SUMS) sums[i] = fmaf(done[i], scales[block - 1][i / 2 % 2], sums[i]);
        EACH(i, BLOCK_SUMS) pin_sum(sums[i]);
    }
}

INLINE void finish_totals(total[STRIPS][STRIP_SUMS], int) {}
INLINE float total_value(total sum) { return sum; }
