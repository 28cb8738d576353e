/* Scheduler: one weight meets every row of X. The grid is [persistent CTAs, split-K], and each CTA
 * takes every gridDim.x-th tile of the host's order, RANGE_TURNS times over, for a range of K each.
 *
 * A scheduler defines `walk`, a CTA's place among its tiles, and the functions below. Each role in
 * the CTA walks by itself, so all must be given the same tiles, from number blockIdx.x on. */
#pragma once
#include "cuda/kernels/tile.cuh"

/* Tiles are known before the previous kernel ends, and every CTA has one. */
#define SCHEDULE_IS_STATIC 1

/* Every thread calls the first before a barrier of the CTA's, and the second before it uses a tile
 * for more than a prefetch. Consumers call the third last. */
INLINE void make_schedule(const product_arguments &) {}
INLINE void confirm_schedule(const product_arguments &) {}
INLINE void write_untiled(const product_arguments &) {}

typedef struct walk {
    uint32_t index;
    int turn;
} walk;

INLINE walk start_walk(const product_arguments &) { return {blockIdx.x}; }
INLINE walk step(const product_arguments &, walk w) {
    if (RANGE_TURNS > 1 && w.turn + 1 < RANGE_TURNS) return {w.index, w.turn + 1};
    return {w.index + gridDim.x};
}
INLINE bool has_tile(const product_arguments &p, walk w) { return w.index < p.order.tiles; }

INLINE tile tile_at(const product_arguments &p, walk w) {
    tile_place place = place_tile(&p.order, w.index, VARIABLE_TILE_N ? STRIPS : 0);
    tile t = {p.weight};
    t.m = place.m_tile * TILE_M;
    t.end_m = p.m;
    t.row_block = place.row_block;
    t.blocks = TILE_BLOCKS > 1 ? min(place.blocks, p.row_blocks - place.row_block) : 1;
    return with_range_of_k(p, t, w.turn);
}
