/* A tile, its stages, and each warp's place in them.
 *
 * A CTA computes a tile of Y: TILE_M rows by TILE_BLOCKS blocks of 64 columns. The operands are
 * swapped: weights are the MMA's A, from registers, and X is its B. So a column of Y is a row of W.
 * A warp holds STRIPS strips of 16 rows of W, and a thread two rows of each, 8 apart.
 *
 * Under a gate, the tiles take W's blocks from its two halves in turn. A thread's first strip is
 * then a gate, its second is that gate's partner, and the two make one strip of Y. A tile that is
 * too tall for two strips has one that straddles both blocks, with the same 8 rows of each.
 */
#pragma once
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/ptx.cuh"
#include "portable/layout.h"

enum { ROLE_NAMES, ROLE_COUNT };
#define HAS_OPERAND(role) (FEATURE_ROLES >> (role)&1)

#define QUANTIZES_X (X_SCALE_IN_EPILOGUE || X_SCALE_IN_SUM)
#define SCALES_ARE_E4M3 (W_SCALE_DTYPE == DTYPE_E4M3)
#define ROW_SCALE_DTYPE (SCALES_ARE_E4M3 ? DTYPE_F32 : W_SCALE_DTYPE)
#define MMA_IS_16_BIT (MMA_DTYPE == DTYPE_F16 || MMA_DTYPE == DTYPE_BF16)
#define MMA_IS_INTEGER (MMA_DTYPE == DTYPE_I8 || MMA_DTYPE == DTYPE_I4)

#define IS_GATED ((GATE & GATE_HAS_UP) != 0)
#define STRADDLES (IS_GATED && STRIPS == 1)
#define OUTPUT_STRIPS (IS_GATED ? 1 : STRIPS)
#define THREAD_COLS (STRADDLES ? 1 : 2) /* of Y, in an output strip */

#define TILE_BLOCKS (WARPGROUPS_N * STRIPS)                  /* along N */
#define STAGE_BLOCKS (WARPGROUPS_K * K_BLOCKS_PER_WARPGROUP) /* along K */
#define STAGE_STRIDE (STAGE_BLOCKS * CHAIN_TURNS) /* from a stage's first block to the next's */
#define OUTPUT_THREADS (WARPGROUPS_N * WARPGROUP_THREADS) /* that end up with the totals */
#define CONSUMER_THREADS (WARPGROUPS_K * OUTPUT_THREADS)
#define CONSUMER_WARPS (CONSUMER_THREADS / 32)
#define FEEDER_THREADS (FEEDS_X ? WARPGROUP_THREADS : X_SCALE_IN_SUM ? 32 : 0)

/* A step is one MMA, which takes 32 bytes of each row of X. */
#define HALF_STEPS (MMA_IS_16_BIT ? 4 : MMA_DTYPE == DTYPE_I4 ? 1 : 2) /* in half a block */
#define BLOCK_STEPS (2 * HALF_STEPS)
#define SWIZZLE_STEPS (SWIZZLE_BYTES / 32)

/* Shared memory starts with barriers: for each stage, two of the ring's and one of the writer's. */
#define FULL_AT 0
#define EMPTY_AT (FULL_AT + 8 * MAX_STAGES)
#define WRITER_BARRIERS_AT (EMPTY_AT + 8 * MAX_STAGES)
#define BARRIERS_END (WRITER_BARRIERS_AT + 8 * MAX_STAGES)

/* A stage is X's swizzle tiles, then W's blocks, then any scales of X for each block of K. */
#define SWIZZLE_TILE_BYTES (TILE_M * SWIZZLE_BYTES)
#define STAGE_SWIZZLE_TILES (STAGE_BLOCKS * BLOCK_STEPS / SWIZZLE_STEPS)
#define X_BYTES (STAGE_SWIZZLE_TILES * SWIZZLE_TILE_BYTES)
#define X_SCALES_IN_STAGE (X_BYTES + TILE_BLOCKS * STAGE_BLOCKS * BLOCK_BYTES)
#define STAGE_END (X_SCALES_IN_STAGE + (X_SCALE_IN_SUM ? STAGE_BLOCKS * TILE_M * 4 : 0))

/* Where a stage holds the first block of the tile's row of blocks `row`. */
INLINE uint32_t stage_weights(int row) { return X_BYTES + row * STAGE_BLOCKS * BLOCK_BYTES; }
INLINE uint32_t stage_x_scales(int block) { return X_SCALES_IN_STAGE + block * TILE_M * 4; }

INLINE uint32_t swizzled_offset(uint32_t row, uint32_t piece) {
    return row * SWIZZLE_BYTES + (piece ^ row % 8) * 16;
}

/* A thread's sums come in accumulator fragments of four: two rows of X by two of W. */
#define STRIP_ACC_FRAGMENTS (TILE_M / 8)
#define STRIP_SUMS (4 * STRIP_ACC_FRAGMENTS)
#define ACC_FRAGMENTS (STRIPS * STRIP_ACC_FRAGMENTS)

#if MMA_IS_INTEGER
typedef int mma_sum;
#define SUM_OPERAND "+r"
#else
typedef float mma_sum;
#define SUM_OPERAND "+f"
#endif

/* What the scheduler hands out. The other parts learn a tile's bounds from nowhere else. */
typedef struct tile {
    weight_pointers weight;
    int m, end_m;               /* its first row of Y; from `end_m` on, rows are not its own */
    int row_block, blocks;      /* of W; fewer than TILE_BLOCKS if it is narrow or ends with N */
    int first_block, end_block; /* its range of K */
    bool resumes, pauses;       /* the CTA also takes the range before it; the one after it */
    int expert;                 /* whose weight it has; 0 unless W is a stack */
} tile;

/* The CTA's range by split-K, or that of its turn. */
INLINE tile with_range_of_k(const product_arguments &p, tile t, int turn) {
    t.first_block = (SPLITS_K ? blockIdx.y : turn) * p.split_blocks;
    t.end_block = SPLITS_K || RANGE_TURNS > 1 ? min(t.first_block + p.split_blocks, p.col_blocks)
                                              : p.col_blocks;
    t.resumes = turn > 0;
    t.pauses = turn + 1 < RANGE_TURNS;
    return t;
}

INLINE int output_cols(const product_arguments &p) { return IS_GATED ? p.n / 2 : p.n; }

/* Which of W's rows of blocks is the tile's `row`. */
INLINE int row_of_blocks(const product_arguments &p, tile t, int row) {
    return IS_GATED ? t.row_block / 2 + row / 2 + row % 2 * (p.row_blocks / 2) : t.row_block + row;
}

INLINE const uint8_t *weight_block(const product_arguments &p, tile t, int row, int col_block) {
    return t.weight.blocks +
           ((int64_t)row_of_blocks(p, t, row) * p.col_blocks + col_block) * BLOCK_BYTES;
}

/* The shuffle tells the compiler that a warp agrees on it. */
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

/* A consumer warp's place in the CTA. */
typedef struct warp_coord {
    int warpgroup_n, warpgroup_k;
    int first_row; /* of its strips, in their blocks */
} warp_coord;

INLINE warp_coord warp_coord_of(int warp) {
    return {warp / 4 % WARPGROUPS_N, WARPGROUPS_K > 1 ? warp / 4 / WARPGROUPS_N : 0,
            STRADDLES ? warp * 8 : warp % 4 * 16};
}

/* Which of the tile's blocks along N holds the warp's first row. */
INLINE int first_block_of(warp_coord warp) { return STRADDLES ? 0 : warp.warpgroup_n * STRIPS; }

/* Where the thread's row `row` of a strip, 0 or 1, lies: blocks and rows from its very first. */
INLINE int blocks_to_row(int strip, int row) { return STRADDLES ? row : strip; }
INLINE int rows_to_row(int row) { return STRADDLES ? 0 : 8 * row; }

INLINE void sync_consumers() { sync_threads(1, CONSUMER_THREADS); }

/* The barrier's number is a constant, or the CTA would reserve all sixteen. */
INLINE void sync_warpgroup(warp_coord warp) {
    EACH(i, WARPGROUPS_N)
        if (warp.warpgroup_n == i) sync_threads(2 + i, WARPGROUP_THREADS);
}

/* A warpgroup that lies outside the tile leaves the tensor cores to the others. */
INLINE bool sits_out(tile t, warp_coord warp) {
    return VARIABLE_TILE_N && first_block_of(warp) >= t.blocks;
}

/* The first row of W in the warp's strip `strip`. For an output strip, that is its column of Y. */
INLINE int strip_column(const product_arguments &p, tile t, warp_coord warp, int strip) {
    return row_of_blocks(p, t, first_block_of(warp) + strip) * BLOCK_ROWS + warp.first_row;
}

/* The same for the thread's row `row` of that strip. */
INLINE int thread_column(const product_arguments &p, tile t, warp_coord warp, int strip, int row) {
    return strip_column(p, t, warp, blocks_to_row(strip, row)) + lane_id() / 4 + rows_to_row(row);
}

/* A place in Y. Tiles have places that lie outside it, or in another's rows. */
typedef struct position {
    int m, n;
    bool inside;
} position;

/* Of the thread's sum number `i` of a strip. */
INLINE position position_of(const product_arguments &p, tile t, warp_coord warp, int strip, int i) {
    int m = t.m + i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
    int n = thread_column(p, t, warp, strip, i / 2 % 2);
    return {m, n, m < t.end_m && n < output_cols(p)};
}
