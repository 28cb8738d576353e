/* How the cells of a sparse row become those of its dense twin, which the kernels then multiply. */
#ifndef NMM_CPU_EXPANSION_H
#define NMM_CPU_EXPANSION_H

#include "portable/layout.h"

/* A chunk is stored as two halves of 16 codes: its two cells, or the low and the high nibbles of
 * one. This is the column of the code that comes `stored`th. */
PORTABLE int stored_column(const layout *l, int stored) {
    int half = stored / 16, word = stored / 4 % 4, byte = stored % 4;
    return decodes_bytes(l->bits) ? 16 * half + byte_column(l->order, word, byte)
                                  : nibble_column(l->order, word, 2 * byte + half);
}

/* For each code of such a half. It may be the first or the second that its quad keeps. */
typedef struct half_expansion {
    uint8_t places_at[CELL_BYTES]; /* in the cell of places */
    struct {
        uint8_t field[CELL_BYTES], place[CELL_BYTES]; /* it is that one if byte & field == place */
        uint8_t code_at[CELL_BYTES];                  /* in the cell of kept codes */
        uint8_t is_high[CELL_BYTES];                  /* all ones for a high nibble */
    } kept[2];
} half_expansion;

typedef struct expansion {
    half_expansion of[BLOCK_CHUNKS][2];
} expansion;

void plan_expansion(const layout *l, expansion *e);

#endif
