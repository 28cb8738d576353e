/* Moving one chunk of 32 codes in and out of the two layouts. */
#ifndef NMM_PORTABLE_CHUNK_H
#define NMM_PORTABLE_CHUNK_H

#include "portable/layout.h"
#include "portable/view.h"

typedef struct __attribute__((aligned(16))) cell {
    uint32_t words[4];
} cell;

/* ---- Packed. Each order is passed as a constant, so that the indices are constants too. ---- */

PORTABLE cell nibbles_in_order(int order, const int codes[CHUNK_COLS]) {
    cell c = {{0}};
    EACH(w, 4)
        EACH(i, 8) c.words[w] |= (uint32_t)codes[nibble_column(order, w, i)] << 4 * i;
    return c;
}

PORTABLE cell bytes_in_order(int order, const int codes[16]) {
    cell c = {{0}};
    EACH(w, 4)
        EACH(i, 4) c.words[w] |= (uint32_t)codes[byte_column(order, w, i)] << 8 * i;
    return c;
}

PORTABLE cell codes_to_nibbles(int order, const int codes[CHUNK_COLS]) {
    if (order == ORDER_BYTES) return nibbles_in_order(ORDER_BYTES, codes);
    if (order == ORDER_HALVES) return nibbles_in_order(ORDER_HALVES, codes);
    return nibbles_in_order(ORDER_PAIRS, codes);
}

PORTABLE cell codes_to_bytes(int order, const int codes[16]) {
    if (order == ORDER_BYTES) return bytes_in_order(ORDER_BYTES, codes);
    return bytes_in_order(ORDER_HALVES, codes);
}

/* Adds chunk `chunk`, a code to a nibble, to the cells of a row of at most 4 bits. */
PORTABLE void merge_nibbles(int bits, int chunk, cell nibbles, cell cells[4]) {
    EACH(c, 4)
        EACH(w, 4) {
            uint32_t word = nibbles.words[w];
            if (bits == 2) word = c == chunk / 2 ? word << chunk % 2 * 2 : 0;
            else if (bits == 3 && chunk == 3) word = (word >> c & 0x11111111U) << 3;
            else if (c != chunk) word = 0;
            cells[c].words[w] |= word;
        }
}

/* The same for half a chunk, a code to a byte, at 5 or 6 bits. The chunk's own cell is `lower`. */
PORTABLE void split_bytes(int bits, int chunk, int half, cell bytes, cell *lower, cell upper[2]) {
    EACH(w, 4) {
        lower->words[w] |= (bytes.words[w] & 0x0F0F0F0FU) << 4 * half;
        uint32_t rest = (bytes.words[w] >> 4 & 0x0F0F0F0FU) << (4 * half + upper_bit(bits, chunk));
        EACH(c, 2) upper[c].words[w] |= BLOCK_CHUNKS + c == upper_cell(bits, chunk) ? rest : 0;
    }
}

PORTABLE cell load_cell(const uint8_t *first_cell, int index) {
    cell c;
    move_16_bytes(&c, first_cell + (int64_t)index * CELL_STRIDE);
    return c;
}

PORTABLE void store_cell(uint8_t *first_cell, int index, cell c) {
    move_16_bytes(first_cell + (int64_t)index * CELL_STRIDE, &c);
}

/* The inverse of merge_nibbles, but for the bits of each nibble above its code. */
PORTABLE cell load_nibbles(int bits, int chunk, const uint8_t *first_cell) {
    if (bits == 3 && chunk == 3) {
        cell a = load_cell(first_cell, 0), b = load_cell(first_cell, 1);
        cell c = load_cell(first_cell, 2);
        EACH(w, 4) c.words[w] = gather_spare_bits(a.words[w], b.words[w], c.words[w]);
        return c;
    }
    cell c = load_cell(first_cell, bits == 2 ? chunk / 2 : chunk);
    if (bits == 2)
        EACH(w, 4) c.words[w] >>= chunk % 2 * 2;
    return c;
}

PORTABLE cell load_bytes(int bits, int chunk, int half, const uint8_t *first_cell) {
    if (bits == 8) return load_cell(first_cell, 2 * chunk + half);
    cell c = load_cell(first_cell, chunk), upper = load_cell(first_cell, upper_cell(bits, chunk));
    EACH(w, 4) c.words[w] = widen_to_bytes(bits, chunk, half, c.words[w], upper.words[w]);
    return c;
}

PORTABLE void read_in_order(int order, int bits, int chunk, const uint8_t *first_cell,
                            int codes[CHUNK_COLS]) {
    if (decodes_bytes(bits)) {
        EACH(half, 2) {
            cell c = load_bytes(bits, chunk, half, first_cell);
            EACH(w, 4)
                EACH(i, 4) {
                    codes[16 * half + byte_column(order, w, i)] = (int)(c.words[w] >> 8 * i & 255);
                }
        }
        return;
    }
    cell c = load_nibbles(bits, chunk, first_cell);
    EACH(w, 4)
        EACH(i, 8) {
            codes[nibble_column(order, w, i)] = (int)(c.words[w] >> 4 * i & ((1U << bits) - 1));
        }
}

/* The inverse of storing chunk `chunk` of a row's cells. */
PORTABLE void read_stored_chunk(const layout *l, const uint8_t *cells, int chunk,
                                int codes[CHUNK_COLS]) {
    if (l->order == ORDER_BYTES) read_in_order(ORDER_BYTES, l->bits, chunk, cells, codes);
    else if (l->order == ORDER_HALVES) read_in_order(ORDER_HALVES, l->bits, chunk, cells, codes);
    else read_in_order(ORDER_PAIRS, l->bits, chunk, cells, codes);
    EACH(i, CHUNK_COLS) codes[i] ^= stored_flip(l);
}

/* ---- Plain. An octet of codes is `bits` whole bytes; a code to a byte is a stream of 8. ---- */

PORTABLE void read_plain_octet(const view *v, int bits, int64_t row, int64_t col, int codes[8]) {
    uint64_t stream = 0;
    int64_t first = col / 8 * bits;
    for (int i = 0; i < bits && first + i < v->cols; i++)
        stream |= (uint64_t)v->data[view_index(v, row, first + i)] << 8 * i;
    EACH(i, 8) codes[i] = (int)(stream >> bits * i & ((1U << bits) - 1));
}

PORTABLE void write_plain_octet(const view *v, int bits, int64_t row, int64_t col,
                                const int codes[8]) {
    uint64_t stream = 0;
    int64_t first = col / 8 * bits;
    EACH(i, 8) stream |= (uint64_t)codes[i] << bits * i;
    for (int i = 0; i < bits && first + i < v->cols; i++)
        v->data[view_index(v, row, first + i)] = (uint8_t)(stream >> 8 * i);
}

#endif
