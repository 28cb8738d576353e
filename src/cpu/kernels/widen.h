/* Brings the cells of a vector of rows into the form that their coding decodes. */
#ifndef NMM_CPU_KERNELS_WIDEN_H
#define NMM_CPU_KERNELS_WIDEN_H

#include "cpu/kernels/expand.h"

/* Room for such cells, as far apart as in a block. */
typedef words cell_buffer[2 * BLOCK_CHUNKS][CELL_STRIDE / VECTOR_BYTES];

ROUTINE void widen_to_nibbles(int bits, const uint8_t *cells, cell_buffer to) {
    EACH(i, 4) {
        const uint8_t *from = cells + i * sizeof(words);
        if (bits == 2) {
            EACH(chunk, BLOCK_CHUNKS)
                to[chunk][i] =
                    load_words(from + chunk / 2 * (int64_t)CELL_STRIDE) >> chunk % 2 * 2 &
                    0x33333333U;
            continue;
        }
        if (bits == 4) { /* see borrows_coding() */
            EACH(chunk, BLOCK_CHUNKS)
                to[chunk][i] = load_words(from + chunk * (int64_t)CELL_STRIDE) ^ 0x88888888U;
            continue;
        }
        words last = {0};
        EACH(chunk, 3) {
            words stored = load_words(from + chunk * (int64_t)CELL_STRIDE);
            to[chunk][i] = stored & 0x77777777U;
            last |= (stored & 0x88888888U) >> (3 - chunk);
        }
        to[3][i] = last;
    }
}

/* The low and the high nibbles of a word, as bytes. */
PORTABLE void part_nibbles(words word, words bytes[2]) {
    EACH(i, 2) bytes[i] = word >> 4 * i & 0x0F0F0F0FU;
}

/* Completes codes of 5 or 6 bits. `upper` has the rest of each at the bottom of its nibble. */
PORTABLE void add_upper_bits(int bits, words upper, words bytes[2]) {
    EACH(i, 2) bytes[i] |= upper << (4 - 4 * i) & ((1U << (bits - 4)) - 1) * 0x10101010U;
}

/* The first word gets the first two bytes of both, and the second their last two. */
PORTABLE void trade_byte_pairs(words bytes[2]) {
    words first = bytes[0], second = bytes[1];
    bytes[0] = (first & 0xFFFFU) | second << 16;
    bytes[1] = first >> 16 | (second & 0xFFFF0000U);
}

/* With halves, each word gets two codes of each half. */
PORTABLE void widen_chunks(int bits, bool halves, const uint8_t *cells, cell_buffer to) {
    KEEP_ROLLED for (int i = 0; i < 4; i++, cells += sizeof(words)) {
        EACH(chunk, BLOCK_CHUNKS) {
            words upper = load_words(cells + upper_cell(bits, chunk) * (int64_t)CELL_STRIDE);
            words bytes[2];
            part_nibbles(load_words(cells + chunk * (int64_t)CELL_STRIDE), bytes);
            add_upper_bits(bits, upper >> upper_bit(bits, chunk), bytes);
            if (halves) trade_byte_pairs(bytes);
            EACH(cell, 2) to[2 * chunk + cell][i] = bytes[cell];
        }
    }
}

/* The first cells of a block's rows from `first_row` on. Integers of 5 or 6 bits stay in place, and
 * the buffer gets their upper cells, as load_cells() gives them. */
PORTABLE const uint8_t *find_cells(coding c, const layout *l, const expansion *e,
                                   const uint8_t *block, int first_row, cell_buffer buffer) {
    const uint8_t *cells = block + (int64_t)first_row * CELL_BYTES;
    if (c.bits == 5 || c.bits == 6) {
        EACH(i, c.bits - 4)
            load_cells(cells + (BLOCK_CHUNKS + i) * (int64_t)CELL_STRIDE, buffer[i]);
        return cells;
    }
    if (c.values < VALUES_TABLE && __builtin_expect(l->is_sparse, 0)) {
        for (int cell = 0; cell < l->bits; cell++)
            expand_cell(e, l, block, cell, first_row, LANES, buffer[cell]);
        return (const uint8_t *)buffer;
    }
    if (c.order == ORDER_BYTES || (c.bits == 8 && c.values != VALUES_UNIFORM)) return cells;
    if (__builtin_expect(l->bits == c.bits && l->order == c.order, 1)) return cells;
    if (c.bits == 8) widen_chunks(c.halves ? 6 : 5, c.halves, cells, buffer);
    else widen_to_nibbles(l->bits, cells, buffer);
    return (const uint8_t *)buffer;
}

#endif
