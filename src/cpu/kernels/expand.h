/* Writes the cells that a sparse block would have if it were dense. */
#ifndef NMM_CPU_KERNELS_EXPAND_H
#define NMM_CPU_KERNELS_EXPAND_H

#include "cpu/kernels/coding.h"

#define VECTOR_ROWS (VECTOR_BYTES / CELL_BYTES) /* whose cells fill a vector */

typedef uint8_t vector_bytes __attribute__((vector_size(VECTOR_BYTES)));

/* At 4 bits, each code is in the low nibble of its byte, under anything. */
PORTABLE words expand_half(const half_expansion *e, bool nibbles, words kept, words places,
                           words codes) {
    places = look_up_bytes(places, broadcast_cell(e->places_at));
    EACH(which, 2) {
        words code = look_up_bytes(kept, broadcast_cell(e->kept[which].code_at));
        if (nibbles) code = select_lanes(broadcast_cell(e->kept[which].is_high), code >> 4, code);
        vector_bytes field = (vector_bytes)(places & broadcast_cell(e->kept[which].field));
        words is_here = (words)(field == (vector_bytes)broadcast_cell(e->kept[which].place));
        codes = select_lanes(is_here, code, codes);
    }
    return codes;
}

/* The stored code of a weight of 0, in every byte of each row's cell. */
PORTABLE words zero_codes(const layout *l, const uint8_t *block, int chunk, int row) {
    if (!l->has_zeros) return (words){0} + (l->order == ORDER_BYTES ? 0 : 0x08080808U);
    const uint8_t *zeros = block + l->zeros_in_block + chunk_group(l, chunk) * BLOCK_ROWS + row;
    words codes;
    EACH(lane, LANES) codes[lane] = zeros[lane / 4] * 0x01010101U;
    return codes;
}

/* Cell `cell` of `count` rows. */
ROUTINE void expand_cell(const expansion *e, const layout *l, const uint8_t *block, int cell,
                         int first_row, int count, words *restrict to) {
    const uint8_t *cells = block + (int64_t)first_row * CELL_BYTES;
    const uint8_t *kept_cells = cells + cell / 2 * (int64_t)CELL_STRIDE;
    const uint8_t *place_cells = cells + code_cells(l) * (int64_t)CELL_STRIDE;
    for (int v = 0; v < count / VECTOR_ROWS; v++) {
        words kept = load_words(kept_cells + v * sizeof(words));
        words places = load_words(place_cells + v * sizeof(words)), halves[2];
        if (l->bits == 8) {
            to[v] = expand_half(&e->of[cell / 2][cell % 2], false, kept, places, (words){0});
            continue;
        }
        words zeros = zero_codes(l, block, cell, first_row + v * VECTOR_ROWS);
        EACH(half, 2) halves[half] = expand_half(&e->of[cell][half], true, kept, places, zeros);
        to[v] = select_lanes((words){0} + 0x0F0F0F0FU, halves[0], halves[1] << 4);
    }
}

#endif
