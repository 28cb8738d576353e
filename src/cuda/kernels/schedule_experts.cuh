/* Scheduler: each expert of a stack meets its own rows of X. Only the device knows which, so each
 * CTA first counts every expert's tiles. Tiles go along N, and then down the rows, and a CTA takes
 * every gridDim.x-th. schedule_dense.cuh says what a scheduler defines. */
#pragma once
#include "cuda/kernels/scan.cuh"
#include "cuda/kernels/tile.cuh"

#define SCHEDULE_IS_STATIC 0

/* Where an expert's rows end, and its tiles along M, counted over all the experts up to it. */
typedef struct __attribute__((aligned(8))) expert_ends {
    int row, m_tile;
} expert_ends;
REQUIRE(sizeof(expert_ends) == SCHEDULE_BYTES_PER_EXPERT);

INLINE expert_ends *schedule(const product_arguments &p) {
    return (expert_ends *)(shared + p.schedule_at);
}

/* For one warp, whose lanes each take a run of experts. An end never lies before an earlier one. */
INLINE void count_tiles(const product_arguments &p) {
    int run = (p.routing.experts + 31) / 32, first = lane_id() * run;
    int count = min(run, p.routing.experts - first), row = 0, tiles = 0;
    expert_ends *own = schedule(p) + first;
    for (int i = 0; i < count; i++) row = max(row, own[i].row);
    row = max_before(row);
    for (int i = 0; i < count; i++) {
        int end = max(row, own[i].row);
        tiles += (uint32_t)(end - row + TILE_M - 1) / TILE_M;
        own[i] = {row = end, tiles};
    }
    int before = running_sum(tiles) - tiles;
    for (int i = 0; i < count; i++) own[i].m_tile += before;
}

#define EACH_OWN_EXPERT(e, p)                                                                      \
    KEEP_ROLLED for (int e = threadIdx.x; e < (p).routing.experts; e += THREADS)

INLINE int read_end(const product_arguments &p, int expert) {
    return max(0, min(*(const volatile int32_t *)(p.routing.ends + expert), p.m));
}

INLINE void make_schedule(const product_arguments &p) {
    if (p.early_ends == ENDS_STALE) await_previous_kernel();
    EACH_OWN_EXPERT(e, p) schedule(p)[e].row = read_end(p, e);
    __syncthreads();
    if (threadIdx.x < 32) count_tiles(p);
}

/* A schedule from ENDS_LIKELY has only steered prefetches so far. */
INLINE void confirm_schedule(const product_arguments &p) {
    if (p.early_ends != ENDS_LIKELY) return;
    await_previous_kernel();
    bool differs = false;
    EACH_OWN_EXPERT(e, p) differs |= schedule(p)[e].row != read_end(p, e);
    /* The vote tells the assembler that warps stay together, which saves registers. */
    if (!__any_sync(ALL_LANES, __syncthreads_or(differs))) return;
    make_schedule(p);
    __syncthreads();
}

INLINE void write_untiled(const product_arguments &p) {
    if (!p.zeroes_rest || blockIdx.y) return;
    KEEP_ROLLED
    for (int m = schedule(p)[p.routing.experts - 1].row + blockIdx.x; m < p.m; m += gridDim.x)
        KEEP_ROLLED
    for (int n = threadIdx.x; n < output_cols(p); n += CONSUMER_THREADS)
        store_float(p.y.data, Y_DTYPE, m * p.y.row_stride + n, 0);
}

typedef struct walk {
    uint32_t index;
    int turn;
    int expert; /* past the last, once no tile is left */
} walk;

/* Its expert is `least`, or a later one. */
INLINE walk walk_at(const product_arguments &p, uint32_t index, int least) {
    int m_tile = quotient(index, p.tiles_across), most = p.routing.experts;
    KEEP_ROLLED
    while (least < most) {
        int middle = (least + most) / 2;
        if (schedule(p)[middle].m_tile > m_tile) most = middle;
        else least = middle + 1;
    }
    return {index, 0, least};
}

INLINE walk start_walk(const product_arguments &p) { return walk_at(p, blockIdx.x, 0); }
INLINE walk step(const product_arguments &p, walk w) {
    if (RANGE_TURNS > 1 && w.turn + 1 < RANGE_TURNS) return {w.index, w.turn + 1, w.expert};
    return walk_at(p, w.index + gridDim.x, w.expert);
}
INLINE bool has_tile(const product_arguments &p, walk w) { return w.expert < p.routing.experts; }

/* A CTA with no tile still reads a weight's table and lifts, so it gets the last expert's. */
INLINE tile tile_at(const product_arguments &p, walk w) {
    int expert = min(w.expert, p.routing.experts - 1), m_tile = quotient(w.index, p.tiles_across);
    int64_t bytes = expert * p.routing.expert_bytes;
    expert_ends before = expert ? schedule(p)[expert - 1] : expert_ends{};
    tile t = {{p.weight.blocks + bytes, p.weight.row_scales + bytes, p.weight.max_scales + bytes,
               p.weight.table + bytes / 4}};
    t.expert = expert;
    t.m = before.row + (m_tile - before.m_tile) * TILE_M;
    t.end_m = schedule(p)[expert].row;
    t.row_block = (w.index - m_tile * p.tiles_across.value) * TILE_BLOCKS;
    t.blocks = TILE_BLOCKS > 1 ? min(TILE_BLOCKS, p.row_blocks - t.row_block) : 1;
    return with_range_of_k(p, t, w.turn);
}
