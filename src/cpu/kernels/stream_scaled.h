/* Small M, where sums are floats: weights go from memory through registers into them, just once. */
#ifndef NMM_CPU_KERNELS_STREAM_SCALED_H
#define NMM_CPU_KERNELS_STREAM_SCALED_H

#include "cpu/kernels/finish.h"

#define MAX_CHAINS 4

/* The sums that a row keeps apart, to hide a multiplier's latency. */
PORTABLE int chains_for(coding c, int rows) {
    if (is_integer(c) && NARROW_DOT) return 1;
    return rows == 1 ? MAX_CHAINS : ORDER_CHAINS;
}

/* Adds one chunk's products for a vector of weight rows. `x` is the first row's strip. */
PORTABLE void stream_chunk(coding c, int rows, int chains, const decoder *d, const uint8_t *cells,
                           int chunk, floats zeros, const uint8_t *x, words partial[][MAX_CHAINS]) {
    x = opaque(x + (int64_t)chunk * chunk_steps(c) * 4);
    EACH(cell, chunk_cells(c)) {
        words loaded[4], steps[4];
        load_chunk_cell(c, cells, chunk, cell, loaded);
        EACH(word, 4)
            EACH(part, word_parts(c)) {
                decode_part(c, d, loaded[word], part, zeros, steps);
                EACH(i, part_steps(c))
                    EACH(row, rows) {
                        int64_t x_word = step_of(c, cell, word, part, i);
                        words *sum = &partial[row][(word * part_steps(c) + i) % chains];
                        words x_lanes = broadcast(x + row * strip_size(is_integer(c)) + 4 * x_word);
                        *sum = multiply_step(is_integer(c), *sum, steps[i], x_lanes);
                    }
            }
    }
}

PORTABLE void stream_floats(coding c, int rows, int chains, bool fixed_order, const layout *l,
                            const decoder *d, const uint8_t *block, int first_row, const uint8_t *x,
                            words *totals) {
    nibble_buffer buffer;
    const uint8_t *cells = find_cells(c, d, block, first_row, buffer);
    for (int group = 0, chunk = 0; chunk < BLOCK_CHUNKS; group++) {
        floats zeros = {0};
        if (c.values == VALUES_UNIFORM) zeros = load_zeros(l, block, group, first_row);
        words partial[STREAM_M][MAX_CHAINS];
        EACH(row, rows)
            EACH(i, MAX_CHAINS) partial[row][i] = (words){0};
        KEEP_ROLLED for (int i = 0; i < group_chunks(l); i++)
            stream_chunk(c, rows, chains, d, cells, chunk++, zeros, x, partial);
        floats scales[2];
        EACH(half, 2) scales[half] = load_scales(c, l, block, group, half, first_row);
        EACH(row, rows) {
            floats sum = (floats)partial[row][0];
            EACH(i, chains - 1) {
                floats next = (floats)partial[row][i + 1];
                bool apart = fixed_order || c.halves;
                if (apart)
                    totals[row] = (words)multiply_add(sum, scales[i % 2], (floats)totals[row]);
                sum = apart ? next : sum + next;
            }
            totals[row] = (words)multiply_add(sum, scales[1], (floats)totals[row]);
        }
    }
}

PORTABLE void stream_integers(coding c, int rows, int chains, const layout *l, const decoder *d,
                              const uint8_t *block, int first_row, const uint8_t *x,
                              words *totals) {
    const uint8_t *cells = block + (int64_t)first_row * CELL_BYTES;
    int run = dot_chunks(l);
    for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk += run) {
        words partial[STREAM_M][MAX_CHAINS];
        EACH(row, rows)
            EACH(i, MAX_CHAINS) partial[row][i] = (words){0};
        KEEP_ROLLED for (int i = 0; i < run; i++)
            stream_chunk(c, rows, chains, d, cells, chunk + i, (floats){0}, x, partial);
        floats scales = load_scales(c, l, block, chunk_group(l, chunk), 0, first_row);
        EACH(row, rows) {
            words sum = broadcast(&((const integer_strip *)x)[row].corrections[chunk]);
            EACH(i, chains) sum += widen_sums(partial[row][i], 1);
            totals[row] = (words)multiply_add(to_floats(sum), scales, (floats)totals[row]);
        }
    }
}

PORTABLE void stream_scaled(coding c, int rows, int chains, const product *p, tile t) {
    const layout l = *p->layout;
    const decoder d = make_decoder(c, p);
    const bool fixed_order = chains == ORDER_CHAINS && p->fixed_order;
    uintptr_t start = (uintptr_t)block_at(p, t.row_block, 1);
    lookahead ahead = {start, start};
    for (int b = 0; b < t.blocks; b++, t.row_block++) {
        words sums[STREAM_M * BLOCK_VECTORS] = {0};
        for (int64_t col_block = 0; col_block < l.col_blocks; col_block++) {
            const uint8_t *block = block_at(p, t.row_block, col_block);
            const uint8_t *x = strip_at(p, t.first_m, col_block);
            KEEP_ROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
                ahead.end += l.block_bytes / BLOCK_VECTORS;
                prefetch_rest(&ahead);
                words totals[STREAM_M];
                EACH(row, rows) totals[row] = sums[sum_index(rows, row, v)];
                if (is_integer(c))
                    stream_integers(c, rows, chains, &l, &d, block, v * LANES, x, totals);
                else
                    stream_floats(c, rows, chains, fixed_order, &l, &d, block, v * LANES, x,
                                  totals);
                EACH(row, rows) sums[sum_index(rows, row, v)] = totals[row];
            }
        }
        finish_tile(p, t, sums);
    }
}

#endif
