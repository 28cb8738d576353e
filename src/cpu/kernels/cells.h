/* Moves one row of a block between a code to a byte and the two layouts, by byte shuffles. */
#ifndef NMM_CPU_KERNELS_CELLS_H
#define NMM_CPU_KERNELS_CELLS_H

#include "cpu/kernels/chunk_codes.h"
#include "cpu/kernels/reorder.h"
#include "portable/chunk.h"

ROUTINE reordering cell_reordering(const layout *l, bool to_stored) {
    uint8_t sources[CHUNK_COLS];
    KEEP_ROLLED for (int stored = 0; stored < CHUNK_COLS; stored++) {
        int col = stored_column(l, stored);
        sources[to_stored ? stored : col] = (uint8_t)(to_stored ? col : stored);
    }
    return make_reordering(sources);
}

/* `codes` are as they are stored: flipped, and zero in the padding. */
PORTABLE void write_cells(int bits, const reordering *r, const uint8_t codes[BLOCK_COLS],
                          uint8_t *first_cell) {
    cell cells[8] = {0};
    EACH(chunk, BLOCK_CHUNKS) {
        cell_bytes halves[2];
        memcpy(halves, &codes[(int64_t)chunk * CHUNK_COLS], sizeof halves);
        reorder(r, halves);
        cell nibbles;
        if (bits == 8) {
            memcpy(&cells[(int64_t)2 * chunk], halves, sizeof halves);
            continue;
        }
        halves[0] |= halves[1] << 4;
        memcpy(&nibbles, halves, sizeof nibbles);
        merge_nibbles(bits, chunk, nibbles, cells);
    }
    EACH(c, bits) move_16_bytes(first_cell + (int64_t)c * CELL_STRIDE, &cells[c]);
}

PORTABLE void read_cells(const layout *l, const reordering *r, const uint8_t *first_cell,
                         uint8_t codes[BLOCK_COLS]) {
    uint8_t mask = (uint8_t)((1 << l->bits) - 1), flip = (uint8_t)stored_flip(l);
    EACH(chunk, BLOCK_CHUNKS) {
        cell_bytes halves[2];
        if (l->bits == 8) {
            EACH(i, 2)
                move_16_bytes(&halves[i], first_cell + (2 * chunk + i) * (int64_t)CELL_STRIDE);
        } else {
            cell nibbles = load_nibbles(l->bits, chunk, first_cell);
            memcpy(halves, &nibbles, sizeof nibbles);
            halves[1] = halves[0] >> 4;
        }
        EACH(i, 2) halves[i] = (halves[i] & mask) ^ flip;
        reorder(r, halves);
        memcpy(&codes[(int64_t)chunk * CHUNK_COLS], halves, sizeof halves);
    }
}

/* ---- A plain octet is `bits` bytes. Three steps spread it over eight, or close it up. ---- */

#define BLOCK_OCTETS (BLOCK_COLS / 8)

/* The low `count` bits of every field of `width` bits. */
PORTABLE uint64_t low_bits(int count, int width) {
    return (((uint64_t)1 << count) - 1) * (~(uint64_t)0 / (((uint64_t)1 << (width - 1) << 1) - 1));
}

/* `stream` may be read up to 8 bytes past its codes. */
PORTABLE void spread_codes(int bits, const uint8_t *stream, uint8_t codes[BLOCK_COLS]) {
    uint64_t octets[BLOCK_OCTETS];
    EACH(i, BLOCK_OCTETS) memcpy(&octets[i], stream + (int64_t)i * bits, sizeof *octets);
    ACROSS(i, BLOCK_OCTETS)
        EACH(step, 3) {
            int count = bits * (4 >> step), width = 64 >> step;
            uint64_t mask = low_bits(count, width);
            octets[i] = (octets[i] & mask) | (octets[i] >> count & mask) << width / 2;
        }
    memcpy(codes, octets, sizeof octets);
}

/* `stream` may be written up to 8 bytes past its codes. */
PORTABLE void close_codes(int bits, const uint8_t codes[BLOCK_COLS], uint8_t *stream) {
    uint64_t octets[BLOCK_OCTETS];
    memcpy(octets, codes, sizeof octets);
    ACROSS(i, BLOCK_OCTETS)
        EACH(step, 3) {
            int count = bits << step, width = 16 << step;
            uint64_t mask = low_bits(count, width);
            octets[i] = (octets[i] & mask) | (octets[i] >> width / 2 & mask) << count;
        }
    EACH(i, BLOCK_OCTETS) memcpy(stream + (int64_t)i * bits, &octets[i], sizeof *octets);
}

#endif
