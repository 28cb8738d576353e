/* The kernel for large M: a panel of weights is decoded into L1, and every row of X passes it. */
#ifndef NMM_CPU_KERNELS_PANELS_H
#define NMM_CPU_KERNELS_PANELS_H

#include "cpu/kernels/finish.h"
#include "cpu/kernels/offsets.h"
#include "cpu/kernels/panel.h"

#define MICRO_M 6      /* rows of X whose sums stay in registers */
#define DEEP_MICRO_M 4 /* the same, where add_dots() needs registers for narrow sums too */

/* What a micro-kernel is specialized for; a constant, like a coding. */
typedef struct arithmetic {
    bool integer, grouped, halves, fixed_order;
    int planes; /* a run's passes: over the planes of its codes, its halves or its chains */
    int depth;  /* see dot_depth() */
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

PORTABLE int burst_steps(arithmetic a) { return a.halves ? 4 : 8; }

/* `count` steps, at least a burst, meet the words of the strips from `first` on. */
PORTABLE void multiply_steps(arithmetic a, int rows, const words (*steps)[PANEL_VECTORS],
                             const uint8_t *strip, uint64_t first, int count, lookahead *ahead,
                             words partial[][PANEL_VECTORS]) {
    int64_t row_bytes = strip_size(a.integer, a.halves);
    const int together = dot_steps(a.depth);
    KEEP_ROLLED
    do {
        /* The next rows' strips follow these, and are fetched as fast as these are used. */
        const uint8_t *next = opaque(strip + rows * (row_bytes + 4 * first));
        EACH(line, (rows + 1) / 2) __builtin_prefetch(next + line * LINE_BYTES);
        prefetch_some(ahead, a.integer ? 2 : 1);

        const uint8_t *x_words = opaque(strip + 4 * first);
        EACH(turn, burst_steps(a) / together)
            EACH(row, rows) {
                words x[MAX_DEPTH], weights[MAX_DEPTH];
                EACH(i, together)
                    x[i] = broadcast(x_words + row * row_bytes + 4 * (turn * together + i));
                EACH(v, PANEL_VECTORS) {
                    EACH(i, together) weights[i] = steps[turn * together + i][v];
                    partial[row][v] = a.integer ? add_dots(a.depth, partial[row][v], weights, x)
                                                : add_product(partial[row][v], weights[0], x[0]);
                }
            }
        first += burst_steps(a);
        steps += burst_steps(a);
    } while (count -= burst_steps(a));
}

/* Adds the sums of a run of chunks to those of the tile. */
PORTABLE void add_run(arithmetic a, int rows, const panel *w, const uint8_t *strip, uint64_t chunk,
                      int plane, words partial[][PANEL_VECTORS], words (*sums)[PANEL_VECTORS]) {
    EACH(row, rows)
        EACH(v, PANEL_VECTORS) {
            words *sum = &sums[row][v];
            if (a.fixed_order) {
                floats scale = w->scales[chunk][plane][v];
                *sum = (words)multiply_add((floats)partial[row][v], scale, (floats)*sum);
            } else if (!a.integer) {
                *sum = (words)((floats)*sum + (floats)partial[row][v]);
            } else if (!a.grouped) {
                *sum += widen_sums(partial[row][v], plane_factor(plane));
            } else {
                const int32_t *correction = correction_at(a.halves, strip, row, chunk, plane);
                floats exact = end_sums(a.depth, partial[row][v], correction);
                *sum = (words)multiply_add(exact, w->scales[chunk][plane][v], (floats)*sum);
            }
        }
    __asm__("" ::: "memory"); /* sums kept in registers across runs would only be spilled */
}

/* Multiplies the panel with `rows` rows of X, `run` chunks at a time. */
PORTABLE void micro_kernel(arithmetic a, int rows, const panel *w, int run, strips x,
                           lookahead *ahead, words (*sums)[PANEL_VECTORS]) {
    const words(*steps)[PANEL_VECTORS] = w->steps;
    for (uint64_t first = 0, chunks = w->chunks; first < chunks; first += run) {
        const uint8_t *strip = chunk_strip(x, first);
        KEEP_ROLLED
        for (int plane = 0; plane < a.planes; plane++) {
            words partial[MICRO_M][PANEL_VECTORS];
            EACH(row, rows) {
                words start = {0};
                if (a.grouped)
                    start = start_sums(a.depth, correction_at(a.halves, strip, row, first, plane));
                EACH(v, PANEL_VECTORS) partial[row][v] = start;
            }
            /* A group lies in one strip, and each of its halves or chains in one piece. */
            bool is_group = a.grouped || a.fixed_order;
            int count = plane_steps(a.integer), done = 0;
            if (is_group) count = count / a.planes * run;
            do {
                uint64_t chunk = first + done, word = chunk % BLOCK_CHUNKS * plane_steps(a.integer);
                if (is_group) word += (uint64_t)plane * count;
                multiply_steps(a, rows, steps, chunk_strip(x, chunk), word, count, ahead, partial);
                steps += count;
            } while (!is_group && ++done < run);
            add_run(a, rows, w, strip, first, plane, partial, sums);
        }
    }
}

PORTABLE void multiply_panel(arithmetic a, const layout *l, const panel *w, strips x, int rows,
                             lookahead ahead, words (*sums)[PANEL_VECTORS]) {
    int run = a.integer && (a.grouped || NARROW_DOT) ? dot_chunks(coding_of(l), l) : w->chunks;
    if (a.halves || (a.integer && NARROW_DOT && !a.depth)) run = 1; /* the same, as a constant */
    if (a.fixed_order) run = group_chunks(l);
    const int most = a.depth ? DEEP_MICRO_M : MICRO_M;
    while (rows) {
        /* Few rows have too few sums to hide a multiplier's latency, so the last two share. */
        int taken = rows <= most ? rows : (int)smaller(most, (rows + 1) / 2);
        EACH(i, most) {
            if (taken == i + 1) micro_kernel(a, i + 1, w, run, x, &ahead, sums);
        }
        x.first += taken * strip_size(a.integer, a.halves);
        sums += taken;
        rows -= taken;
    }
    prefetch_rest(&ahead);
}

PORTABLE int panel_col_bytes(coding c) {
    return chunk_steps(c) * PANEL_VECTORS * VECTOR_BYTES / CHUNK_COLS;
}

typedef void (*panel_user)(const layout *l, const panel *w, strips x, int rows, lookahead ahead,
                           words (*sums)[PANEL_VECTORS]);

#define PANEL_USER(name, ...)                                                                      \
    static void name(const layout *l, const panel *w, strips x, int rows, lookahead ahead,         \
                     words(*sums)[PANEL_VECTORS]) {                                                \
        multiply_panel((arithmetic){__VA_ARGS__}, l, w, x, rows, ahead, sums);                     \
    }
PANEL_USER(use_floats, .planes = 1)
PANEL_USER(use_floats_in_order, .fixed_order = true, .planes = ORDER_CHAINS)
PANEL_USER(use_exactly, .integer = true, .planes = 1)
PANEL_USER(use_planes, .integer = true, .planes = 2)
PANEL_USER(use_groups, .integer = true, .grouped = true, .planes = 1)
PANEL_USER(use_groups_1, .integer = true, .grouped = true, .planes = 1, .depth = 1)
PANEL_USER(use_groups_2, .integer = true, .grouped = true, .planes = 1, .depth = 2)
PANEL_USER(use_halves, .integer = true, .grouped = true, .halves = true, .planes = 2,
           .depth = NARROW_DOT)

PORTABLE panel_user find_panel_user(const product *p) {
    coding c = coding_of(p->layout);
    if (!c.integer) return p->fixed_order ? use_floats_in_order : use_floats;
    if (sums_exactly(p->layout)) return NARROW_DOT && planes(c) == 2 ? use_planes : use_exactly;
    if (c.halves) return use_halves;
    if (!NARROW_DOT || !dot_depth(c)) return use_groups;
    return dot_depth(c) == 1 ? use_groups_1 : use_groups_2;
}

typedef void (*panel_decoder)(const product *p, const uint8_t *block, int first_vector, panel *out);

static void run_panels(panel_decoder decode, const product *p, tile t) {
    const layout *l = p->layout;
    int64_t weight_rows = smaller(BLOCK_ROWS, l->n - t.row_block * BLOCK_ROWS);
    words sums[BLOCK_PANELS][t.rows][PANEL_VECTORS];
    memset(sums, 0, sizeof sums);
    panel w;
    panel_user use_panel = find_panel_user(p);
    for (int64_t col = 0; col < l->k; col += p->panel_cols) {
        int64_t col_block = col / BLOCK_COLS;
        strips x = {strip_at(p, t.first_m, col_block), p->y.rows * strip_bytes(l)};
        w.chunks = (int)ceil_div(smaller(p->panel_cols, l->k - col), CHUNK_COLS);
        if (multiplies_integers(l) && !sums_exactly(l))
            w.chunks = (int)round_up(w.chunks, dot_chunks(coding_of(l), l));
        if (p->fixed_order) w.chunks = (int)round_up(w.chunks, BLOCK_CHUNKS);
        /* While a panel is multiplied, its share of the next columns' blocks is fetched. */
        const uint8_t *block = block_at(p, t.row_block, col_block);
        uintptr_t bytes = ceil_div(w.chunks, BLOCK_CHUNKS) * l->block_bytes;
        uintptr_t share = (uintptr_t)p->panel_cols / BLOCK_COLS * l->block_bytes / BLOCK_PANELS;
        for (int i = 0; i < ceil_div(weight_rows, (int64_t)PANEL_VECTORS * LANES); i++) {
            uintptr_t next = (uintptr_t)block + bytes + i * share;
            decode(p, block, i * PANEL_VECTORS, &w);
            lookahead ahead = {next, next + share};
            use_panel(l, &w, x, t.rows, ahead, sums[i]);
            if (l->has_offsets)
                subtract_offsets(p, t, col_block, i * PANEL_VECTORS, (i + 1) * PANEL_VECTORS,
                                 sums[i][0]);
        }
    }
    finish_tile(p, t, &sums[0][0][0]);
}

#endif
