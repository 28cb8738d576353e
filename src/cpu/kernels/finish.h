/* The last step of a tile: row scales, bias and the rounding to Y's dtype. */
#ifndef NMM_CPU_KERNELS_FINISH_H
#define NMM_CPU_KERNELS_FINISH_H

#include "cpu/kernels/prepare.h"

/* A tile's sums are laid out by panel, as [BLOCK_PANELS][rows][PANEL_VECTORS]. They are int32 for
 * integer schemes with row scales, and otherwise floats. */
#define BLOCK_PANELS (BLOCK_VECTORS / PANEL_VECTORS)

PORTABLE int64_t sum_index(int rows, int row, int vector) {
    return (vector / PANEL_VECTORS * rows + row) * PANEL_VECTORS + vector % PANEL_VECTORS;
}

static void finish_tile(const product *p, tile t, const words *sums) {
    const layout *l = p->layout;
    int64_t first_n = t.row_block * BLOCK_ROWS;
    int count = (int)smaller(BLOCK_ROWS, l->n - first_n);
    float scales[BLOCK_ROWS] = {0}, bias[BLOCK_ROWS] = {0}, y[BLOCK_ROWS];
    if (!l->group) {
        const uint8_t *row_scales = p->weight + scale_offset(l, first_n, 0);
        WITH_FLOAT_DTYPE(l->scale_dtype, read_floats, row_scales, scales, BLOCK_ROWS);
    }
    if (p->bias.data) read_view(&p->bias, 0, first_n, count, bias);

    bool exact = multiplies_integers(l) && !l->group;
    for (int row = 0; row < t.rows; row++) {
        int64_t m = t.first_m + row;
        words correction = {0};
        if (exact) correction = broadcast(((const integer_strip *)strip_at(p, m, 0))->corrections);
        EACH(v, BLOCK_VECTORS) {
            words sum = sums[sum_index(t.rows, row, v)];
            floats value = (exact ? to_floats(sum + correction) : (floats)sum) * p->x_scales[m];
            if (!l->group) value *= (floats)load_words(&scales[(int64_t)v * LANES]);
            if (p->bias.data) value += (floats)load_words(&bias[(int64_t)v * LANES]);
            memcpy(&y[(int64_t)v * LANES], &value, sizeof value);
        }
        WITH_FLOAT_DTYPE(p->y.dtype, write_floats, view_address(&p->y, m, first_n), y, count);
    }
}

#endif
