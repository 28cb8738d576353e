/* Changes the order of a chunk's 32 bytes, by byte shuffles. */
#ifndef NMM_CPU_KERNELS_REORDER_H
#define NMM_CPU_KERNELS_REORDER_H

#include "cpu/expansion.h"
#include "cpu/kernels/floats.h"

#define NO_BYTE 0x80 /* shuffle_bytes() gives zero for it */

/* A chunk's codes are two halves of 16 bytes, whether in the order of columns or as stored: as its
 * two cells, or as the low and the high nibbles of one. `from[to half][from half]` picks bytes. */
typedef struct reordering {
    cell_bytes from[2][2];
} reordering;

/* Byte i will come from sources[i]. */
ROUTINE reordering make_reordering(const uint8_t sources[CHUNK_COLS]) {
    reordering r;
    memset(&r, NO_BYTE, sizeof r);
    KEEP_ROLLED for (int to = 0; to < CHUNK_COLS; to++) r.from[to / 16][sources[to] / 16][to % 16] =
        sources[to] % 16;
    return r;
}

PORTABLE void reorder(const reordering *r, cell_bytes halves[2]) {
    cell_bytes a = halves[0], b = halves[1];
    EACH(i, 2) halves[i] = shuffle_bytes(a, r->from[i][0]) | shuffle_bytes(b, r->from[i][1]);
}

#endif
