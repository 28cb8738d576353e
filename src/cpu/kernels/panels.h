/* The kernel for large M: a panel of weights is decoded into L1, and every row of X passes it. */
#ifndef NMM_CPU_KERNELS_PANELS_H
#define NMM_CPU_KERNELS_PANELS_H

#include "cpu/kernels/finish.h"
#include "cpu/kernels/panel.h"

#define MICRO_M 6 /* rows of X whose sums stay in registers */

/* What a micro-kernel is specialized for; a constant, like a coding. */
typedef struct arithmetic {
    bool integer, grouped, fixed_order;
    int planes;
} arithmetic;

/* X as a micro-kernel walks it. */
typedef struct strips {
    const uint8_t *first;
    int64_t block_stride;
} strips;

/* The strip, of the first row, that holds a chunk of the panel. */
PORTABLE const uint8_t *chunk_strip(strips x, uint64_t chunk) {
    return x.first + chunk / BLOCK_CHUNKS * x.block_stride;
}

#define BURST_STEPS 8

/* `count` steps, at least a burst, meet the words of the strips from `first` on. */
PORTABLE void multiply_steps(arithmetic a, int rows, const words (*steps)[PANEL_VECTORS],
                             const uint8_t *strip, uint64_t first, int count, lookahead *ahead,
                             words partial[][PANEL_VECTORS]) {
    int64_t row_bytes = strip_size(a.integer);
    KEEP_ROLLED
    do {
        /* The next rows' strips follow these, and are fetched as fast as these are used. */
        const uint8_t *next = opaque(strip + rows * (row_bytes + 4 * first));
        EACH(line, (rows + 1) / 2) __builtin_prefetch(next + line * LINE_BYTES);
        prefetch_some(ahead, a.integer ? 2 : 1);

        const uint8_t *x_words = opaque(strip + 4 * first);
        EACH(i, BURST_STEPS)
            EACH(row, rows) {
                words x_lanes = broadcast(x_words + row * row_bytes + 4 * i);
                EACH(v, PANEL_VECTORS) {
                    partial[row][v] =
                        multiply_step(a.integer, partial[row][v], steps[i][v], x_lanes);
                }
            }
        first += BURST_STEPS;
        steps += BURST_STEPS;
    } while (count -= BURST_STEPS);
}

/* Adds the sums of a run of chunks to those of the tile. */
PORTABLE void add_run(arithmetic a, int rows, const panel *w, strips x, uint64_t chunk, int plane,
                      words partial[][PANEL_VECTORS], words (*sums)[PANEL_VECTORS]) {
    const integer_strip *strip = (const integer_strip *)chunk_strip(x, chunk);
    EACH(row, rows)
        EACH(v, PANEL_VECTORS) {
            words *sum = &sums[row][v];
            if (a.fixed_order) {
                floats scale = w->scales[ORDER_CHAINS * chunk + plane][v];
                *sum = (words)multiply_add((floats)partial[row][v], scale, (floats)*sum);
            } else if (!a.integer) {
                *sum = (words)((floats)*sum + (floats)partial[row][v]);
            } else if (!a.grouped) {
                *sum += widen_sums(partial[row][v], plane_factor(plane));
            } else {
                words exact = widen_sums(partial[row][v], 1) +
                              broadcast(&strip[row].corrections[chunk % BLOCK_CHUNKS]);
                *sum = (words)multiply_add(to_floats(exact), w->scales[chunk][v], (floats)*sum);
            }
        }
    __asm__("" ::: "memory"); /* sums kept in registers across runs would only be spilled */
}

/* Multiplies the panel with `rows` rows of X, `run` chunks at a time. */
PORTABLE void micro_kernel(arithmetic a, int rows, const panel *w, int run, strips x,
                           lookahead *ahead, words (*sums)[PANEL_VECTORS]) {
    const words(*steps)[PANEL_VECTORS] = w->steps;
    for (uint64_t first = 0, chunks = w->chunks; first < chunks; first += run) {
        KEEP_ROLLED
        for (int plane = 0; plane < a.planes; plane++) {
            words partial[MICRO_M][PANEL_VECTORS];
            EACH(row, rows)
                EACH(v, PANEL_VECTORS) partial[row][v] = (words){0};
            /* Under a fixed order the planes are chains, each in one piece. */
            int count = a.fixed_order ? run * CHAIN_STEPS : plane_steps(a.integer), done = 0;
            do {
                uint64_t chunk = first + done, word = chunk % BLOCK_CHUNKS * plane_steps(a.integer);
                if (a.fixed_order) word += (uint64_t)plane * count;
                multiply_steps(a, rows, steps, chunk_strip(x, chunk), word, count, ahead, partial);
                steps += count;
            } while (!a.fixed_order && ++done < run);
            add_run(a, rows, w, x, first, plane, partial, sums);
        }
    }
}

PORTABLE void multiply_panel(arithmetic a, const layout *l, const panel *w, strips x, int rows,
                             lookahead ahead, words (*sums)[PANEL_VECTORS]) {
    int run = a.integer && (a.grouped || NARROW_DOT) ? dot_chunks(l) : w->chunks;
    if (a.fixed_order) run = group_chunks(l);
    while (rows) {
        /* Few rows have too few sums to hide a multiplier's latency, so the last two share. */
        int taken = rows <= MICRO_M ? rows : (int)smaller(MICRO_M, (rows + 1) / 2);
        EACH(i, MICRO_M) {
            if (taken == i + 1) micro_kernel(a, i + 1, w, run, x, &ahead, sums);
        }
        x.first += taken * strip_size(a.integer);
        sums += taken;
        rows -= taken;
    }
    prefetch_rest(&ahead);
}

PORTABLE int panel_col_bytes(coding c) {
    return chunk_steps(c) * PANEL_VECTORS * VECTOR_BYTES / CHUNK_COLS;
}

ROUTINE void use_panel(const layout *l, const panel *w, strips x, int rows, lookahead ahead,
                       words (*sums)[PANEL_VECTORS]) {
    if (!multiplies_integers(l))
        multiply_panel((arithmetic){.planes = 1}, l, w, x, rows, ahead, sums);
    else if (l->group)
        multiply_panel((arithmetic){true, true, .planes = 1}, l, w, x, rows, ahead, sums);
    else if (NARROW_DOT && l->bits == 8)
        multiply_panel((arithmetic){true, .planes = 2}, l, w, x, rows, ahead, sums);
    else multiply_panel((arithmetic){true, .planes = 1}, l, w, x, rows, ahead, sums);
}

ROUTINE void use_panel_in_order(const layout *l, const panel *w, strips x, int rows,
                                lookahead ahead, words (*sums)[PANEL_VECTORS]) {
    multiply_panel((arithmetic){.fixed_order = true, .planes = ORDER_CHAINS}, l, w, x, rows, ahead,
                   sums);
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
        if (p->fixed_order) w.chunks = (int)round_up(w.chunks, BLOCK_CHUNKS);
        /* While a panel is multiplied, its share of the next columns' blocks is fetched. */
        const uint8_t *block = block_at(p, t.row_block, col_block);
        uintptr_t bytes = ceil_div(w.chunks, BLOCK_CHUNKS) * l->block_bytes;
        uintptr_t share = (uintptr_t)p->panel_cols / BLOCK_COLS * l->block_bytes / BLOCK_PANELS;
        for (int i = 0; i < ceil_div(weight_rows, (int64_t)PANEL_VECTORS * LANES); i++) {
            uintptr_t next = (uintptr_t)block + bytes + i * share;
            decode(p, block, i * PANEL_VECTORS, &w);
            lookahead ahead = {next, next + share};
            if (p->fixed_order) use_panel_in_order(l, &w, x, t.rows, ahead, sums[i]);
            else use_panel(l, &w, x, t.rows, ahead, sums[i]);
        }
    }
    finish_tile(p, t, &sums[0][0][0]);
}

#endif
