/* Summer: the MMA adds up all of K. Any group scales were applied to the weights. */
#pragma once
#include MULTIPLIER

typedef mma_sum total;
#define BLOCK_MMA_BATCHES 2

INLINE void add_mma_batch(const decoder &d, const block_operands &b, int half,
                          total totals[STRIPS][STRIP_SUMS]) {
    half_fragments a[STRIPS];
    EACH(strip, STRIPS) decode_half(d, b, strip, half, a[strip]);
    multiply(totals, a, STRIPS, b, half, 0, HALF_STEPS, false);
    if (DEFERS_RELEASE) await_all_but_last_multiply();
    else if (half == 1) await_multiplies(totals, STRIPS, b.rows);
}

INLINE void finish_totals(total totals[STRIPS][STRIP_SUMS], int rows) {
    if (DEFERS_RELEASE) await_multiplies(totals, STRIPS, rows);
}

/* The low bits of an integer sum are zeros where the values were shifted up. */
INLINE float total_value(total sum) {
#if MMA_IS_INTEGER
    return (float)(sum >> (FOLDS ? 0 : VALUE_SHIFT));
#else
    return sum;
#endif
}
