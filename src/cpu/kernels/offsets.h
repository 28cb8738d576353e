/* Real-valued offsets. Each meets only the sum of X over its group, so they stay out of the steps.
 * Every kernel takes a block's offsets off right after that block, and so gets the same bits. */
#ifndef NMM_CPU_KERNELS_OFFSETS_H
#define NMM_CPU_KERNELS_OFFSETS_H

#include "cpu/kernels/decode.h"

/* For the vectors from `first` to `end`, whole panels. `sums` are those of the first panel on. */
ROUTINE void subtract_offsets(const product *p, tile t, int64_t col_block, int first, int end,
                              words *sums) {
    block_terms offsets;
    read_terms(p->layout, block_at(p, t.row_block, col_block), OFFSETS, first, end, offsets);
    const float *x_sums = x_sums_at(p, t.first_m, col_block);
    for (int panel = first; panel < end; panel += PANEL_VECTORS) {
        KEEP_ROLLED for (int64_t row = 0; row < t.rows; row++, sums += PANEL_VECTORS) {
            EACH(v, PANEL_VECTORS) {
                floats sum = (floats)sums[v];
                EACH(chunk, BLOCK_CHUNKS)
                    sum = multiply_add(-offsets[chunk][panel + v],
                                       splat(x_sums[row * BLOCK_CHUNKS + chunk]), sum);
                sums[v] = (words)sum;
            }
        }
    }
}

#endif
