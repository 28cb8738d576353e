/* 2:4 sparsity. A quad is four adjacent weights of a row, of which two are kept. Their places are a
 * nibble, with the lower place in bits 0-1: the form that the sparse MMAs read. */
#ifndef NMM_PORTABLE_SPARSE_H
#define NMM_PORTABLE_SPARSE_H

#include "portable/weight_job.h"

#define QUAD 4
#define CHUNK_QUADS (CHUNK_COLS / QUAD)

/* A tie goes to the lower place. */
PORTABLE uint32_t places_of_largest(const uint32_t ranks[QUAD]) {
    uint32_t places = 0;
    EACH(i, QUAD) {
        int place = QUAD - 1 - i, above = 0;
        EACH(j, QUAD) above += j < place ? ranks[j] >= ranks[place] : ranks[j] > ranks[place];
        if (above < 2) places = places << 2 | (uint32_t)place;
    }
    return places;
}

PORTABLE int kept_place(uint32_t places, int which) { return (int)(places >> 2 * which & 3); }

PORTABLE bool is_kept(uint32_t places, int place) {
    return kept_place(places, 0) == place || kept_place(places, 1) == place;
}

/* 2 for a code that must be kept. e4m3's -0 gets 1, so that it comes back wherever there is room.
 */
PORTABLE uint32_t code_rank(const layout *l, int zero, int code) {
    if (l->values == VALUES_E4M3 && code == 0x80) return 1;
    return code == zero ? 0 : 2;
}

/* The word of places of the chunk that holds (row, col). */
PORTABLE uint32_t *chunk_places(const layout *l, uint8_t *packed, int64_t row, int64_t col) {
    uint8_t *cell = packed + cells_offset(l, row, col) + (int64_t)code_cells(l) * CELL_STRIDE;
    return (uint32_t *)cell + col % BLOCK_COLS / CHUNK_COLS;
}

/* An octet of the job's dense rows, pruned if the format is sparse. A NaN is always kept. */
PORTABLE void load_weights(const weight_job *job, int64_t row, int64_t col, float weights[8]) {
    load_octet(&job->dense, row, col, weights);
    if (!job->layout.is_sparse) return;
    EACH(quad, 2) {
        uint32_t ranks[QUAD];
        EACH(i, QUAD) {
            int64_t at = smaller(col + QUAD * quad + i, job->layout.k - 1);
            float weight = job->importance ? sqrtf(job->importance[at]) : 1.0F;
            /* A column of no importance still beats a zero. */
            uint32_t is_nonzero = weights[QUAD * quad + i] != 0;
            ranks[i] = magnitude_bits(weights[QUAD * quad + i] * weight) + is_nonzero;
        }
        uint32_t places = places_of_largest(ranks);
        EACH(i, QUAD)
            if (!is_kept(places, i)) weights[QUAD * quad + i] = 0;
    }
}

/* Returns the places of a chunk of stored codes, whose first `columns` are real. */
PORTABLE uint32_t compress_chunk(const layout *l, int zero, int columns,
                                 const int codes[CHUNK_COLS], int kept[CHUNK_COLS / 2]) {
    uint32_t word = 0;
    EACH(quad, CHUNK_QUADS) {
        uint32_t ranks[QUAD];
        EACH(i, QUAD) {
            int col = QUAD * quad + i;
            ranks[i] = col < columns ? code_rank(l, zero, codes[col] ^ stored_flip(l)) : 0;
        }
        uint32_t places = places_of_largest(ranks);
        EACH(which, 2)
            EACH(i, QUAD)
                if (!i || kept_place(places, which) == i)
                    kept[2 * quad + which] = codes[QUAD * quad + i];
        word |= places << 4 * quad;
    }
    return word;
}

/* Its inverse, on codes of any kind. */
PORTABLE void expand_chunk(uint32_t word, int zero, const int kept[CHUNK_COLS / 2],
                           int codes[CHUNK_COLS]) {
    EACH(quad, CHUNK_QUADS)
        EACH(i, QUAD) {
            uint32_t places = word >> 4 * quad;
            codes[QUAD * quad + i] = kept_place(places, 0) == i   ? kept[2 * quad]
                                     : kept_place(places, 1) == i ? kept[2 * quad + 1]
                                                                  : zero;
        }
}

#endif
