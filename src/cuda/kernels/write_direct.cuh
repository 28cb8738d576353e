/* Writer: each thread stores its own totals. */
#pragma once
#include "cuda/kernels/write_plain.cuh"

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &,
                       total totals[STRIPS][STRIP_SUMS]) {
    if (sits_out(e.t, e.warp)) return;
    EACH(j, STRIP_ACC_FRAGMENTS)
        EACH(strip, OUTPUT_STRIPS) store_acc_fragment(p, e, strip, j, totals);
}
