/* Small M, for integers with row scales. Memory sets the pace, so cells are multiplied just as they
 * lie. Unlike elsewhere, a weight row then has four lanes, a quad, which is added up at the end. */
#ifndef NMM_CPU_KERNELS_STREAM_EXACT_H
#define NMM_CPU_KERNELS_STREAM_EXACT_H

#include "cpu/kernels/finish.h"

#define CELL_VECTORS (CELL_STRIDE / VECTOR_BYTES) /* hold one cell of each row of a block */

/* A core reads several distant runs faster than one, so a tile's row blocks take turns. */
#define TURN_BYTES 256
#define AHEAD_BYTES (3 * CELL_STRIDE)

/* `x` meets the low and the high nibbles. 8-bit codes meet only the first. */
PORTABLE words add_products(coding c, words sums, const words steps[2], const words x[2]) {
    if (c.bits == 8 && NARROW_DOT) {
        EACH(plane, planes(c))
            sums += widen_sums(dot((words){0}, steps[plane], x[0]), plane_factor(plane));
        return sums;
    }
    words partial = NARROW_DOT ? (words){0} : sums;
    EACH(i, part_steps(c)) partial = dot(partial, steps[i], x[i]);
    return NARROW_DOT ? sums + widen_sums(partial, 1) : partial;
}

PORTABLE void take_turn(coding c, int rows, const uint8_t *cells, const words x[][2],
                        words *quads) {
    prefetch_lines(&(lookahead){.at = (uintptr_t)cells + AHEAD_BYTES}, TURN_BYTES / LINE_BYTES);
    EACH(v, TURN_BYTES / VECTOR_BYTES) {
        words steps[4];
        decode_part(c, NULL, (code_word){load_words(cells + v * sizeof(words))}, 0, (words){0},
                    steps);
        EACH(row, rows)
            quads[v * rows + row] = add_products(c, quads[v * rows + row], steps, x[row]);
    }
}

/* `quads` is [CELL_VECTORS][t.rows]. */
ROUTINE void finish_quads(const product *p, tile t, const words *quads) {
    words sums[STREAM_M * BLOCK_VECTORS];
    for (int row = 0; row < t.rows; row++) {
        KEEP_ROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            words four[4], parts[4];
            EACH(i, 4) four[i] = quads[(4 * v + i) * t.rows + row];
            load_cells((const uint8_t *)four, parts);
            sums[sum_index(t.rows, row, v)] = parts[0] + parts[1] + parts[2] + parts[3];
        }
    }
    finish_tile(p, t, sums);
}

PORTABLE void stream_exact(coding c, int rows, const product *p, tile t) {
    int64_t cell_cols = CHUNK_COLS / chunk_cells(c), cols = p->layout->col_blocks * BLOCK_COLS;
    /* Dense blocks hold nothing but cells. */
    const uint8_t *cells = block_at(p, t.row_block, 0);
    int64_t stride = cols / cell_cols * CELL_STRIDE;
    words quads[MAX_STREAM_BLOCKS][CELL_VECTORS * rows];
    words expanded[MAX_STREAM_BLOCKS][CELL_VECTORS];
    memset(quads, 0, t.blocks * sizeof *quads);
    for (int64_t col = 0; col < cols; col += cell_cols, cells += CELL_STRIDE) {
        if (p->layout->is_sparse) {
            for (int b = 0; b < t.blocks; b++)
                expand_cell(p->expansion, p->layout, block_at(p, t.row_block + b, col / BLOCK_COLS),
                            (int)(col % BLOCK_COLS / cell_cols), 0, BLOCK_ROWS, expanded[b]);
            cells = (const uint8_t *)expanded, stride = sizeof *expanded;
        }
        const uint8_t *codes = strip_at(p, t.first_m, col / BLOCK_COLS) + col % BLOCK_COLS;
        words x[STREAM_M][2];
        EACH(row, rows)
            EACH(i, cell_cols / CELL_BYTES)
                x[row][i] =
                    broadcast_cell(codes + row * strip_size(true, false) + i * sizeof(cell_bytes));
        KEEP_ROLLED for (int64_t at = 0; at < CELL_STRIDE; at += TURN_BYTES) {
            KEEP_ROLLED for (int b = 0; b < t.blocks; b++)
                take_turn(c, rows, cells + b * stride + at, x, &quads[b][at / VECTOR_BYTES * rows]);
        }
    }
    for (int b = 0; b < t.blocks; b++, t.row_block++) finish_quads(p, t, quads[b]);
}

#endif
