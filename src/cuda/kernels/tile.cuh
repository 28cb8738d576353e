/* How the work is cut up. The host defines the constants that are not defined here.
 *
 * A CTA computes a tile of Y: TILE_M rows by GROUPS_N * STRIPS blocks of 64 columns. The operands
 * are swapped: weights are the MMA's A, from registers, and X is its B. So a warp holds STRIPS
 * strips of 16 weight rows, and a thread two rows of each, 8 apart. GROUPS_K warpgroups share each
 * strip, and take RUN blocks of K each from every stage.
 */
#pragma once
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/ptx.cuh"
#include "portable/layout.h"

#define TILE_BLOCKS (GROUPS_N * STRIPS)
#define STAGE_BLOCKS (GROUPS_K * RUN)
#define OUTPUT_THREADS (GROUPS_N * GROUP_THREADS)
#define CONSUMER_THREADS (GROUPS_K * OUTPUT_THREADS)
#define CONSUMER_WARPS (CONSUMER_THREADS / 32)
#define FEEDER_THREADS (FEEDS_X ? GROUP_THREADS : ROWS_SHARE_SCALES ? 32 : 0)

/* A step is one MMA, which takes 32 bytes of each row of X. */
#define MMA_IS_16_BIT (MMA_DTYPE == DTYPE_F16 || MMA_DTYPE == DTYPE_BF16)
#define MMA_IS_INTEGER (MMA_DTYPE == DTYPE_I8 || MMA_DTYPE == DTYPE_I4)
#define HALF_STEPS (MMA_IS_16_BIT ? 4 : MMA_DTYPE == DTYPE_I4 ? 1 : 2) /* in half a block */
#define BLOCK_STEPS (2 * HALF_STEPS)
#define SHEET_STEPS 4
#define SHEET_BYTES (TILE_M * SHEET_ROW_BYTES)
#define STAGE_SHEETS (STAGE_BLOCKS * BLOCK_STEPS / SHEET_STEPS)
#define X_BYTES (STAGE_SHEETS * SHEET_BYTES) /* a stage: these, then its blocks of weights */

/* Sum 4 * j + i of a strip is row 8 * j + lane % 4 * 2 + i % 2 of the tile, and weight row
 * lane / 4 + i / 2 * 8 of the strip. Those four are a quad. */
#define STRIP_QUADS (TILE_M / 8)
#define STRIP_SUMS (4 * STRIP_QUADS)
#define QUADS (STRIPS * STRIP_QUADS)

#if MMA_IS_INTEGER
typedef int mma_sum;
#define SUM_OPERAND "+r"
#else
typedef float mma_sum;
#define SUM_OPERAND "+f"
#endif

typedef struct tile {
    int m, row_block; /* its first row of Y, and its first block of weight rows */
    int blocks;       /* its rows of blocks: TILE_BLOCKS, unless it is narrow or ends with N */
} tile;

INLINE tile locate_tile(const product_arguments &p, uint32_t index) {
    tile_place place = place_tile(&p.order, index, NARROWS ? STRIPS : 0);
    int blocks = TILE_BLOCKS > 1 ? min(place.blocks, p.row_blocks - place.row_block) : 1;
    return {(int)place.m_tile * TILE_M, (int)place.row_block, blocks};
}

/* The grid is [CTAs that walk the tiles, parts of K]. */
#define EACH_TILE(index, p)                                                                        \
    for (uint32_t index = blockIdx.x; index < (p).order.tiles; index += gridDim.x)

INLINE int first_block(const product_arguments &p) {
    return SPLITS_K ? blockIdx.y * p.part_blocks : 0;
}

INLINE int end_block(const product_arguments &p) {
    return SPLITS_K ? min(first_block(p) + p.part_blocks, p.col_blocks) : p.col_blocks;
}

INLINE const uint8_t *weight_block(const product_arguments &p, int row_block, int col_block) {
    return p.weight + ((int64_t)row_block * p.col_blocks + col_block) * BLOCK_BYTES;
}

/* Where a stage holds the first block of the tile's row of blocks `row`. */
INLINE uint32_t stage_weights(int row) { return X_BYTES + row * STAGE_BLOCKS * BLOCK_BYTES; }

/* Behind them, if a feeder brings them, X's scales for each of the stage's blocks. */
INLINE uint32_t stage_x_scales(int block) {
    return stage_weights(TILE_BLOCKS) + block * TILE_M * 4;
}

INLINE uint32_t sheet_offset(uint32_t row, uint32_t piece) {
    return row * SHEET_ROW_BYTES + (piece ^ row % 8) * 16;
}

/* The shuffle tells the compiler that a warp agrees on it. */
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

/* A consumer's place in the CTA. */
typedef struct seat {
    int group_n, group_k;
    int first_row; /* of its warp's strips, in their blocks */
} seat;

INLINE seat seat_of(int warp) {
    return {warp / 4 % GROUPS_N, GROUPS_K > 1 ? warp / 4 / GROUPS_N : 0, warp % 4 * 16};
}

INLINE void sync_consumers() { sync_threads(1, CONSUMER_THREADS); }

/* The barrier's number is a constant, or the CTA would reserve all sixteen. */
INLINE void sync_group(seat s) {
    EACH(group, GROUPS_N)
        if (s.group_n == group) sync_threads(2 + group, GROUP_THREADS);
}

/* A group that lies outside the tile leaves the tensor cores to the others. */
INLINE bool sits_out(tile t, seat s) { return NARROWS && s.group_n * STRIPS >= t.blocks; }

/* The first column of Y in the warp's strip `strip`. */
INLINE int strip_column(tile t, seat s, int strip) {
    return (t.row_block + s.group_n * STRIPS + strip) * BLOCK_ROWS + s.first_row;
}
