/* Small M, where sums are floats: weights go from memory through registers into them, just once. */
#ifndef NMM_CPU_KERNELS_STREAM_SCALED_H
#define NMM_CPU_KERNELS_STREAM_SCALED_H

#include "cpu/kernels/finish.h"
#include "cpu/kernels/offsets.h"

#define MAX_CHAINS 4

/* The sums that a row keeps apart, to hide a multiplier's latency. */
PORTABLE int chains_for(coding c, int rows) {
    if (c.integer) return NARROW_DOT && !c.halves ? 1 : 2;
    return rows == 1 ? MAX_CHAINS : ORDER_CHAINS;
}

/* One chunk of a vector of weight rows, with its words in the first row of X. */
typedef struct stream_chunk {
    const uint8_t *cells, *x;
    cell_buffer *buffer;
    int index;
    words zeros;
} stream_chunk;

PORTABLE words x_lanes(coding c, stream_chunk chunk, int row, int64_t step) {
    return broadcast(chunk.x + row * strip_size(c.integer, c.halves) + 4 * step);
}

PORTABLE void multiply_floats(coding c, int rows, int chains, const decoder *d, stream_chunk chunk,
                              words partial[][MAX_CHAINS]) {
    EACH(cell, chunk_cells(c)) {
        code_word loaded[4];
        load_chunk_cell(c, chunk.cells, *chunk.buffer, chunk.index, cell, loaded);
        EACH(word, 4)
            EACH(part, word_parts(c)) {
                words steps[4];
                decode_part(c, d, loaded[word], part, chunk.zeros, steps);
                EACH(i, part_steps(c))
                    EACH(row, rows) {
                        words *sum = &partial[row][i % chains];
                        words x = x_lanes(c, chunk, row, step_of(c, cell, word, part, i));
                        *sum = add_product(*sum, steps[i], x);
                    }
            }
    }
}

PORTABLE void multiply_integers(coding c, int rows, int chains, const decoder *d,
                                stream_chunk chunk, words partial[][MAX_CHAINS]) {
    const int depth = dot_depth(c), together = dot_steps(depth);
    code_word loaded[4];
    load_chunk_cell(c, chunk.cells, *chunk.buffer, chunk.index, 0, loaded);
    EACH(turn, 4 / together) {
        words steps[MAX_DEPTH][2];
        EACH(i, together) integer_steps(c, d, loaded[turn * together + i], chunk.zeros, steps[i]);
        EACH(half, 2)
            EACH(row, rows) {
                words weights[MAX_DEPTH], x[MAX_DEPTH], *sum = &partial[row][half % chains];
                EACH(i, together) {
                    weights[i] = steps[i][half];
                    x[i] = x_lanes(c, chunk, row, step_of(c, 0, turn * together + i, 0, half));
                }
                *sum = add_dots(depth, *sum, weights, x);
            }
    }
}

/* Adds a row's chains to its total. If they stay `apart`, they take the two scales by turns. */
PORTABLE floats add_float_chains(int chains, bool apart, const words partial[MAX_CHAINS],
                                 const floats scales[2], floats total) {
    floats sum = (floats)partial[0];
    EACH(i, chains - 1) {
        if (apart) total = multiply_add(sum, scales[i % 2], total);
        sum = apart ? (floats)partial[i + 1] : sum + (floats)partial[i + 1];
    }
    return multiply_add(sum, scales[1], total);
}

PORTABLE floats add_integer_chains(coding c, int chains, const words partial[MAX_CHAINS],
                                   const int32_t *corrections, const floats scales[2],
                                   floats total) {
    const int halves = c.halves ? 2 : 1;
    EACH(half, halves) {
        words sum = chains > 1 && !c.halves ? partial[0] + partial[1] : partial[half];
        total = multiply_add(end_sums(dot_depth(c), sum, &corrections[half]), scales[half], total);
    }
    return total;
}

/* A vector of a block's rows. */
typedef struct stream_rows {
    const uint8_t *block, *x; /* `x` is the strip of the first row of X */
    block_scales scales;
    int first_row;
} stream_rows;

/* The `run` chunks from `chunk` on, which lie in group `group`. */
PORTABLE void stream_run(coding c, int rows, int chains, bool fixed_order, const layout *l,
                         const decoder *d, stream_rows w, stream_chunk chunk, int run,
                         int64_t group, floats *totals) {
    const int first = chunk.index;
    chunk.zeros = load_zeros(c, l, d->implied_zeros, w.block, group, w.first_row);
    words partial[STREAM_M][MAX_CHAINS];
    EACH(row, rows)
        EACH(i, chains) {
            partial[row][i] = (words){0};
            if (c.integer && (c.halves || !i))
                partial[row][i] =
                    start_sums(dot_depth(c), correction_at(c.halves, w.x, row, first, i));
        }
    KEEP_ROLLED for (int i = 0; i < run; i++, chunk.index++) {
        chunk.x = opaque(w.x + (int64_t)chunk.index * chunk_steps(c) * 4);
        if (c.integer) multiply_integers(c, rows, chains, d, chunk, partial);
        else multiply_floats(c, rows, chains, d, chunk, partial);
    }
    floats scales[2];
    EACH(half, 2) scales[half] = load_scales(c, w.scales, group, half, w.first_row);
    EACH(row, rows) {
        if (c.integer)
            totals[row] = add_integer_chains(c, chains, partial[row],
                                             correction_at(c.halves, w.x, row, first, 0), scales,
                                             totals[row]);
        else
            totals[row] = add_float_chains(chains, fixed_order || c.halves, partial[row], scales,
                                           totals[row]);
    }
}

PORTABLE void stream_vector(coding c, int rows, int chains, bool fixed_order, const layout *l,
                            const decoder *d, stream_rows w, floats *totals) {
    cell_buffer buffer;
    stream_chunk chunk = {find_cells(c, l, d->expansion, w.block, w.first_row, buffer),
                          .buffer = &buffer};
    if (rows == 1 && (c.bits == 5 || c.bits == 6)) { /* unrolled, their shifts are constants */
        EACH(i, BLOCK_CHUNKS) {
            chunk.index = i;
            stream_run(c, rows, chains, fixed_order, l, d, w, chunk, 1, i, totals);
        }
        return;
    }
    const int run = c.integer ? dot_chunks(c, l) : c.halves ? 1 : group_chunks(l);
    const bool is_group = !c.integer || !NARROW_DOT || dot_depth(c);
    KEEP_ROLLED for (int64_t i = 0; chunk.index < BLOCK_CHUNKS; i++, chunk.index += run)
        stream_run(c, rows, chains, fixed_order, l, d, w, chunk, run,
                   is_group ? i : chunk_group(l, chunk.index), totals);
}

PORTABLE void stream_scaled(coding c, int rows, int chains, const product *p, tile t) {
    const layout l = *p->layout;
    const decoder d = make_decoder(c, p);
    const bool fixed_order = chains == ORDER_CHAINS && p->fixed_order;
    /* Two blocks ahead, since a block's scales lie at its end and are needed at its start. */
    uintptr_t start = (uintptr_t)block_at(p, t.row_block, 2);
    lookahead ahead = {start, start};
    for (int b = 0; b < t.blocks; b++, t.row_block++) {
        words sums[STREAM_M * BLOCK_VECTORS] = {0};
        for (int64_t col_block = 0; col_block < l.col_blocks; col_block++) {
            const uint8_t *block = block_at(p, t.row_block, col_block);
            const uint8_t *x = strip_at(p, t.first_m, col_block);
            block_terms room;
            block_scales scales = find_scales(c, p->layout, block, 0, BLOCK_VECTORS, room);
            KEEP_ROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
                ahead.end += l.block_bytes / BLOCK_VECTORS;
                prefetch_rest(&ahead);
                floats totals[STREAM_M];
                EACH(row, rows) totals[row] = (floats)sums[sum_index(rows, row, v)];
                stream_rows w = {block, x, scales, v * LANES};
                stream_vector(c, rows, chains, fixed_order, &l, &d, w, totals);
                EACH(row, rows) sums[sum_index(rows, row, v)] = (words)totals[row];
            }
            if (l.has_offsets) subtract_offsets(p, t, col_block, 0, BLOCK_VECTORS, sums);
        }
        finish_tile(p, t, sums);
    }
}

#endif
