/* Which part of Y each tile is. The host makes the order, and kernels read it.
 *
 * The wide tiles come first, and then those that are a warpgroup narrower. Each kind is walked in
 * bands of rows, so that the tiles that run together share operands. */
#ifndef NMM_CUDA_KERNELS_TILE_ORDER_H
#define NMM_CUDA_KERNELS_TILE_ORDER_H

#include "portable/base.h"

/* Divides what is under 2^31 by a product and a shift: a CTA's first load waits for two of them. */
typedef struct divisor {
    uint32_t value, multiplier, shift;
} divisor;

PORTABLE divisor divisor_of(int64_t value) {
    uint32_t shift = 31;
    while ((int64_t)1 << (shift - 31) < value) shift++;
    divisor d = {(uint32_t)value, (uint32_t)ceil_div((int64_t)1 << shift, value), shift};
    return d;
}

PORTABLE uint32_t quotient(uint32_t a, divisor d) {
    return (uint32_t)((uint64_t)a * d.multiplier >> d.shift);
}

typedef struct tile_order {
    uint32_t tiles, m_tiles;
    uint32_t wide_columns, wide_blocks; /* how many there are, and their rows of blocks */
    divisor wide_band, narrow_band;     /* the tiles of a whole band */
    divisor height, last_height;        /* of a band, in tiles */
} tile_order;

typedef struct tile_place {
    uint32_t m_tile, row_block, blocks; /* the last may reach past N */
} tile_place;

/* `narrowing` is the rows of blocks that a narrow tile lacks, or 0 if there can be none. */
PORTABLE tile_place place_tile(const tile_order *o, uint32_t index, uint32_t narrowing) {
    uint32_t width = o->wide_blocks, first = 0;
    divisor band = o->wide_band;
    if (narrowing && index >= o->wide_columns * o->m_tiles) {
        index -= o->wide_columns * o->m_tiles, first = o->wide_columns * width;
        band = o->narrow_band, width -= narrowing;
    }
    uint32_t bands = quotient(index, band), rest = index - bands * band.value;
    uint32_t top = bands * o->height.value;
    divisor height = top + o->height.value > o->m_tiles ? o->last_height : o->height;
    uint32_t across = quotient(rest, height);
    tile_place place = {top + rest - across * height.value, first + across * width, width};
    return place;
}

#endif
