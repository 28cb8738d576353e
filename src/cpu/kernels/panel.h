/* A panel: some columns of a few vectors of weight rows, decoded into L1. */
#ifndef NMM_CPU_KERNELS_PANEL_H
#define NMM_CPU_KERNELS_PANEL_H

#include "cpu/kernels/fixed_order.h"

#define MAX_PANEL_STEPS (MAX_PANEL_BYTES / (PANEL_VECTORS * VECTOR_BYTES))

typedef struct panel {
    /* Floats include their group's scale, unless the order is fixed. Others have it apart. */
    words steps[MAX_PANEL_STEPS][PANEL_VECTORS];
    floats scales[MAX_PANEL_COLS / CHUNK_COLS][2][PANEL_VECTORS]; /* by chunk, and half or chain */
    int chunks;
} panel;

/* Writes one vector of each of a chunk's steps, among those of its block. `run` is the chunks of a
 * group under a fixed order, and otherwise 0. */
PORTABLE void decode_steps(coding c, const decoder *d, const uint8_t *cells, cell_buffer buffer,
                           int chunk, int run, words zeros, const floats scales[2], words *to) {
    int taken = 0;
    EACH(cell, chunk_cells(c)) {
        code_word loaded[4];
        words steps[4];
        load_chunk_cell(c, cells, buffer, chunk, cell, loaded);
        EACH(word, 4)
            EACH(part, word_parts(c)) {
                decode_part(c, d, loaded[word], part, zeros, steps);
                EACH(i, part_steps(c)) {
                    int64_t step = run ? chained_step(run, chunk, taken++)
                                       : chunk * chunk_steps(c) + step_of(c, cell, word, part, i);
                    to[step * PANEL_VECTORS] =
                        c.integer || run ? steps[i] : (words)((floats)steps[i] * scales[i % 2]);
                }
            }
    }
}

/* Decodes the rows from `first_vector` on, from `block` on. */
PORTABLE void decode_panel(coding c, const product *p, const uint8_t *block, int first_vector,
                           panel *out) {
    const layout l = *p->layout;
    const decoder d = make_decoder(c, p);
    int chunks = out->chunks, run = !c.integer && p->fixed_order ? group_chunks(&l) : 0;
    for (int first = 0; first < chunks; first += BLOCK_CHUNKS, block += l.block_bytes) {
        block_terms room;
        block_scales all_scales =
            find_scales(c, p->layout, block, first_vector, first_vector + PANEL_VECTORS, room);
        KEEP_ROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            int first_row = (first_vector + v) * LANES;
            cell_buffer buffer;
            const uint8_t *cells = find_cells(c, &l, d.expansion, block, first_row, buffer);
            KEEP_ROLLED for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++) {
                int group = chunk_group(&l, chunk);
                words zeros = load_zeros(c, &l, d.implied_zeros, block, group, first_row);
                floats scales[2];
                EACH(half, 2) {
                    scales[half] = load_scales(c, all_scales, group, half, first_row);
                    if (run || (c.integer && (c.halves || !half)))
                        out->scales[first + chunk][half][v] = scales[half];
                }
                words *to = &out->steps[first * chunk_steps(c)][v];
                if (run) decode_steps(c, &d, cells, buffer, chunk, run, zeros, scales, to);
                else decode_steps(c, &d, cells, buffer, chunk, 0, zeros, scales, to);
            }
        }
    }
}

#endif
