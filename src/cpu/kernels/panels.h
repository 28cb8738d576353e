/* The kernel for large M: a panel of weights is decoded into L1, and every row of X passes it. */
#ifndef NMM_CPU_KERNELS_PANELS_H
#define NMM_CPU_KERNELS_PANELS_H

#include "cpu/kernels/finish.h"

#define MICRO_M 6 /* rows of X whose sums stay in registers */
#define MAX_PANEL_STEPS (MAX_PANEL_BYTES / (PANEL_VECTORS * VECTOR_BYTES))

typedef struct panel {
    words steps[MAX_PANEL_STEPS][PANEL_VECTORS]; /* floats include their group's scale */
    floats scales[MAX_PANEL_STEPS / (CHUNK_COLS / 4)][PANEL_VECTORS]; /* of integers, by chunk */
    int chunks;
} panel;

/* Decodes the rows from `first_vector` on, from `block` on. */
PORTABLE void decode_panel(coding c, const product *p, const uint8_t *block, int first_vector,
                           panel *out) {
    const layout l = *p->layout;
    const decoder d = make_decoder(c, p);
    int chunks = out->chunks;
    for (int first = 0; first < chunks; first += BLOCK_CHUNKS, block += l.block_bytes) {
        KEEP_ROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            int first_row = (first_vector + v) * LANES;
            const uint8_t *cells = block + (int64_t)first_row * CELL_BYTES;
            prefetch_share(&l, block, p->panel_cols / BLOCK_COLS, first_vector + v);
            KEEP_ROLLED for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++) {
                floats scales = load_scales(&l, block, chunk_group(&l, chunk), first_row);
                floats zeros = load_zeros(&l, block, chunk_group(&l, chunk), first_row);
                if (is_integer(c)) out->scales[first + chunk][v] = scales;
                words(*to)[PANEL_VECTORS] = &out->steps[(int64_t)(first + chunk) * chunk_steps(c)];
                EACH(cell, chunk_cells(c)) {
                    words loaded[4], steps[8];
                    load_chunk_cell(c, &d, cells, chunk, cell, loaded);
                    EACH(word, 4) {
                        decode_word(c, &d, loaded[word], zeros, steps);
                        EACH(i, word_steps(c)) {
                            to[step_of(c, cell, word, i)][v] =
                                is_integer(c) ? steps[i] : (words)((floats)steps[i] * scales);
                        }
                    }
                }
            }
        }
    }
}

/* What a micro-kernel is specialized for; a constant, like a coding. */
typedef struct arithmetic {
    bool integer, grouped;
    int planes;
} arithmetic;

/* X as a micro-kernel walks it. */
typedef struct strips {
    const uint8_t *first;
    int64_t block_stride;
} strips;

PORTABLE const uint8_t *chunk_strip(strips x, int chunk) {
    return x.first + chunk / BLOCK_CHUNKS * x.block_stride;
}

PORTABLE void multiply_chunk(arithmetic a, int rows, const panel *w, int chunk, int plane, strips x,
                             words partial[][PANEL_VECTORS]) {
    int64_t count = plane_steps(a.integer), row_bytes = strip_size(a.integer);
    const words(*steps)[PANEL_VECTORS] = &w->steps[(chunk * a.planes + plane) * count];
    const uint8_t *x_words = chunk_strip(x, chunk) + chunk % BLOCK_CHUNKS * count * 4;
    KEEP_ROLLED for (int64_t first = 0; first < count; first += 8) {
        /* The next rows' strips follow these, and are fetched as fast as these are used. */
        EACH(line, (rows + 1) / 2) {
            int64_t used = (chunk % BLOCK_CHUNKS * count + first) * 4 * rows;
            __builtin_prefetch(chunk_strip(x, chunk) + rows * row_bytes + used + line * LINE_BYTES);
        }
        EACH(i, 8)
            EACH(row, rows) {
                words x_lanes = broadcast(x_words + row * row_bytes + 4 * (first + i));
                EACH(v, PANEL_VECTORS) {
                    partial[row][v] =
                        multiply_step(a.integer, partial[row][v], steps[first + i][v], x_lanes);
                }
            }
    }
}

/* Adds the panel's products with `rows` rows of X to their sums, `run` chunks at a time. */
PORTABLE void micro_kernel(arithmetic a, int rows, const panel *w, int run, strips x,
                           words (*sums)[PANEL_VECTORS]) {
    for (int first = 0; first < w->chunks; first += run) {
        EACH(plane, a.planes) {
            words partial[MICRO_M][PANEL_VECTORS];
            EACH(row, rows)
                EACH(v, PANEL_VECTORS) partial[row][v] = (words){0};
            for (int chunk = first; chunk < first + run; chunk++)
                multiply_chunk(a, rows, w, chunk, plane, x, partial);
            const integer_strip *strip = (const integer_strip *)chunk_strip(x, first);
            EACH(row, rows)
                EACH(v, PANEL_VECTORS) {
                    words *sum = &sums[row][v];
                    if (!a.integer) {
                        *sum = (words)((floats)*sum + (floats)partial[row][v]);
                        continue;
                    }
                    words wide = widen_sums(partial[row][v], plane_factor(plane));
                    if (!a.grouped) {
                        *sum += wide;
                        continue;
                    }
                    wide += broadcast(&strip[row].corrections[first % BLOCK_CHUNKS]);
                    *sum = (words)multiply_add(to_floats(wide), w->scales[first][v], (floats)*sum);
                }
            /* Sums kept in registers across runs would only be spilled. */
            __asm__("" ::: "memory");
        }
    }
}

PORTABLE void multiply_panel(arithmetic a, const layout *l, const panel *w, strips x, int rows,
                             words (*sums)[PANEL_VECTORS]) {
    int run = a.integer && (a.grouped || NARROW_DOT) ? dot_chunks(l) : w->chunks;
    for (; rows >= MICRO_M; rows -= MICRO_M, sums += MICRO_M) {
        micro_kernel(a, MICRO_M, w, run, x, sums);
        x.first += MICRO_M * strip_size(a.integer);
    }
    EACH(i, MICRO_M - 1) {
        if (rows == i + 1) micro_kernel(a, i + 1, w, run, x, sums);
    }
}

PORTABLE int panel_col_bytes(coding c) {
    return chunk_steps(c) * PANEL_VECTORS * VECTOR_BYTES / CHUNK_COLS;
}

ROUTINE void use_panel(const layout *l, const panel *w, strips x, int rows,
                       words (*sums)[PANEL_VECTORS]) {
    if (!multiplies_integers(l)) multiply_panel((arithmetic){false, false, 1}, l, w, x, rows, sums);
    else if (l->group) multiply_panel((arithmetic){true, true, 1}, l, w, x, rows, sums);
    else if (NARROW_DOT && l->bits == 8)
        multiply_panel((arithmetic){true, false, 2}, l, w, x, rows, sums);
    else multiply_panel((arithmetic){true, false, 1}, l, w, x, rows, sums);
}

typedef void (*panel_decoder)(const product *p, const uint8_t *block, int first_vector, panel *out);

static void run_panels(panel_decoder decode, const product *p, tile t) {
    const layout *l = p->layout;
    int64_t weight_rows = smaller(BLOCK_ROWS, l->n - t.row_block * BLOCK_ROWS);
    words sums[BLOCK_PANELS][t.rows][PANEL_VECTORS];
    memset(sums, 0, sizeof sums);
    panel w;
    for (int64_t col = 0; col < l->k; col += p->panel_cols) {
        int64_t col_block = col / BLOCK_COLS;
        strips x = {strip_at(p, t.first_m, col_block), p->y.rows * strip_bytes(l)};
        w.chunks = (int)ceil_div(smaller(p->panel_cols, l->k - col), CHUNK_COLS);
        if (multiplies_integers(l) && l->group) w.chunks = (int)round_up(w.chunks, dot_chunks(l));
        for (int i = 0; i < ceil_div(weight_rows, (int64_t)PANEL_VECTORS * LANES); i++) {
            decode(p, block_at(p, t.row_block, col_block), i * PANEL_VECTORS, &w);
            use_panel(l, &w, x, t.rows, sums[i]);
        }
    }
    finish_tile(p, t, &sums[0][0][0]);
}

#endif
