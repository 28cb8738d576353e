/* The last step of a tile: row scales, bias, residual and the rounding to Y's dtype. */
#ifndef NMM_CPU_KERNELS_FINISH_H
#define NMM_CPU_KERNELS_FINISH_H

#include "cpu/kernels/prepare.h"

/* A tile's sums are laid out by panel, as [BLOCK_PANELS][rows][PANEL_VECTORS]. They are int32 where
 * sums_exactly(), and otherwise floats. */
#define BLOCK_PANELS (BLOCK_VECTORS / PANEL_VECTORS)

PORTABLE int64_t sum_index(int rows, int row, int vector) {
    return (vector / PANEL_VECTORS * rows + row) * PANEL_VECTORS + vector % PANEL_VECTORS;
}

ROUTINE void finish_tile(const product *p, tile t, const words *sums) {
    const layout *restrict l = p->layout;
    int64_t first_n = t.row_block * BLOCK_ROWS;
    int count = (int)smaller(BLOCK_ROWS, l->n - first_n);
    float scales[BLOCK_ROWS] = {0}, bias[BLOCK_ROWS] = {0}, y[BLOCK_ROWS];
    if (l->has_row_scales) read_floats(&p->by_role[NMM_ROW_SCALES], 0, first_n, count, scales);
    const view *biases = &p->by_role[NMM_BIAS];
    if (biases->data) read_floats(biases, 0, first_n, count, bias);
    const view *residuals = &p->by_role[NMM_RESIDUAL];
    if (residuals->data) memset(y, 0, sizeof y);

    bool exact = sums_exactly(l);
    for (int row = 0; row < t.rows; row++) {
        int64_t m = t.first_m + row;
        words correction = {0};
        if (exact) correction = broadcast(((const integer_strip *)strip_at(p, m, 0))->corrections);
        if (residuals->data) read_floats(residuals, m, first_n, count, y);
        ACROSS(v, BLOCK_VECTORS) {
            words sum = sums[sum_index(t.rows, row, v)];
            floats value = exact ? to_floats(sum + correction) : (floats)sum * p->table.unit;
            value *= p->x_scales[m];
            if (l->has_row_scales) value *= (floats)load_words(&scales[(int64_t)v * LANES]);
            if (biases->data) value += (floats)load_words(&bias[(int64_t)v * LANES]);
            if (residuals->data) value += (floats)load_words(&y[(int64_t)v * LANES]);
            /* Which of two NaNs an instruction passes on depends on the kernel. */
            if (p->fixed_order)
                value = (floats)select_lanes((words)(value <= splat(INFINITY)), (words)value,
                                             (words)splat(NAN));
            store_words(&y[(int64_t)v * LANES], (words)value);
        }
        write_floats(&p->y, m, first_n, count, y);
    }
}

#endif
