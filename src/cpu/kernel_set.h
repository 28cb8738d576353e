/* What the kernels of one instruction set offer, and what they are given. */
#ifndef NMM_CPU_KERNEL_SET_H
#define NMM_CPU_KERNEL_SET_H

#include "core/backend.h"
#include "cpu/expansion.h"

#define STREAM_M 4          /* rows of X that the streaming kernel takes at once */
#define MAX_STREAM_BLOCKS 4 /* row blocks of the weight that it reads side by side */
#define MAX_PANEL_M 256     /* rows of X that may share a decoded panel */
#define MAX_PANEL_COLS (4 * BLOCK_COLS)
#define MAX_PANEL_BYTES 32768 /* a panel lies on the stack, and should stay in L1 */
#define ORDER_CHAINS 2        /* sums that a row keeps apart under a fixed order */

/* One row of prepared X, over the columns of one block of weights. Padding is zero. */
typedef struct float_strip {
    float values[BLOCK_COLS];
} float_strip;

typedef struct integer_strip {
    int8_t codes[BLOCK_COLS];
    /* What to add to the dot product that starts at each chunk, or at each half of one, for weights
     * that are multiplied as unsigned codes. In an exact sum, the row's first serves all of it. */
    int32_t corrections[];
} integer_strip;

PORTABLE bool multiplies_integers(const layout *l) {
    return l->x_codes == DTYPE_I8 || l->x_codes == DTYPE_I4;
}

/* Whether one int32 holds the sum over all of K. */
PORTABLE bool sums_exactly(const layout *l) {
    return multiplies_integers(l) && !l->group && !l->by_quantize_x;
}

/* Whether each half of a chunk has its own scale. */
PORTABLE bool has_halves(const layout *l) { return l->block_groups > BLOCK_CHUNKS; }

PORTABLE int64_t strip_size(bool integer, bool halves) {
    size_t corrections = (halves ? 2 : 1) * sizeof(int32_t[BLOCK_CHUNKS]);
    return (int64_t)(integer ? sizeof(integer_strip) + corrections : sizeof(float_strip));
}

PORTABLE int64_t strip_bytes(const layout *l) {
    return strip_size(multiplies_integers(l), has_halves(l));
}

/* That of a chunk or of its half, `row` rows after the chunk's strip `first`. */
PORTABLE const int32_t *correction_at(bool halves, const uint8_t *first, int row, uint64_t chunk,
                                      int half) {
    const integer_strip *strip = (const integer_strip *)(first + row * strip_size(true, halves));
    return &strip->corrections[halves ? chunk % BLOCK_CHUNKS * 2 + half : chunk % BLOCK_CHUNKS];
}

/* A table for integer products: entry i stands for entries[i] * unit. */
typedef struct integer_table {
    int8_t entries[16];
    float unit;
} integer_table;

/* No entry's magnitude exceeds `reach`. */
integer_table round_table(const float *values, int count, int reach);

/* A product over some of a call's rows. */
typedef struct product {
    const layout *layout;
    const uint8_t *weight;
    rows_job source;        /* X, with its scales if it is codes; `to` is not used */
    view by_role[ROLES], y; /* the row scales are the weight's own, if the call has none */
    uint8_t *strips;        /* [col_blocks][rows] */
    float *x_scales;        /* [rows]; 1 where there is none, or where the strips hold it already */
    float *x_sums;          /* [col_blocks][rows][BLOCK_CHUNKS], for a weight with offsets */
    integer_table table;    /* the unit is 1 where there is none */
    const expansion *expansion; /* of a sparse weight */
    int panel_cols;             /* 0 for the streaming kernel */
    bool fixed_order; /* of floats, in every kernel; those of integers all share one anyway */
} product;

PORTABLE float *x_sums_at(const product *p, int64_t row, int64_t col_block) {
    return p->x_sums + (col_block * p->y.rows + row) * BLOCK_CHUNKS;
}

/* The part of Y that some row blocks of the weight and some rows of X give. */
typedef struct tile {
    int64_t row_block, first_m;
    int blocks, rows; /* only the streaming kernel takes more than one block */
} tile;

typedef void (*tile_kernel)(const product *p, tile t);

typedef struct tile_kernels {
    tile_kernel stream, panels;
    int panel_col_bytes; /* of one decoded column */
    int table_reach;     /* for round_table() */
} tile_kernels;

typedef struct kernel_set {
    void (*run_rows)(const rows_job *job, int64_t first, int64_t end);
    /* Does a job for some of its rows. NULL leaves all jobs to run_portable_items(). */
    void (*run_weight_rows)(const weight_job *job, int64_t first, int64_t end);
    /* Fills the strips and the scale of one row of X. */
    void (*prepare_row)(const product *p, int64_t row);
    tile_kernels (*find_tile_kernels)(const layout *l);
} kernel_set;

void run_portable_items(const weight_job *job, int64_t first, int64_t end);

extern const kernel_set generic_kernels, avx2_kernels, avx512_kernels, neon_kernels;

#endif
