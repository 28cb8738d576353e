/* Summer: the MMA adds up one group, or one block, which is then scaled and added to an fp32 total.
 * Integer weights cannot take their group scales any other way; fp8's MMA keeps too few bits for a
 * long sum; and at small M there are fewer sums to scale than weights. */
#pragma once
#include MULTIPLIER

typedef float total;
#define BLOCK_MMA_BATCHES 1

#define GROUP_STEPS (BLOCK_STEPS / (W_SCALE_IN_SUM ? BLOCK_GROUPS : 1))
#define STEPS_AT_ONCE (GROUP_STEPS < HALF_STEPS ? GROUP_STEPS : HALF_STEPS)
/* Large tiles have registers for the partials of one strip only. */
#define STRIPS_AT_ONCE (STRIPS * TILE_M > 64 ? 1 : STRIPS)

/* They are read while the MMA runs, since the tensor cores stand idle from its end to the next.
 * Those of X take bandwidth from the MMA, so two strips, which lie under one scale, share them. */
typedef struct partial_scales {
    float of_weights[2];
    float2 of_rows[STRIP_ACC_FRAGMENTS]; /* in their place, where X has scales too */
} partial_scales;

INLINE partial_scales read_scales(const block_operands &b, int strip, int chunk) {
    partial_scales s = {};
    EACH(row, 2)
        s.of_weights[row] = W_SCALE_IN_SUM ? block_scale(b, strip, group_of(chunk), row) : 1.0F;
    EACH(j, X_SCALE_IN_SUM ? STRIP_ACC_FRAGMENTS : 0) {
        float2 of_x = ((const float2 *)(shared + b.x_scales))[4 * j + lane_id() % 4];
        s.of_rows[j] = {of_x.x * s.of_weights[0], of_x.y * s.of_weights[0]};
    }
    return s;
}

INLINE void add_partial(const partial_scales &s, const mma_sum partial[STRIP_SUMS],
                        total totals[STRIP_SUMS]) {
    EACH(i, STRIP_SUMS) {
        float2 of_rows = s.of_rows[i / 4];
        float scale = X_SCALE_IN_SUM ? (i % 2 ? of_rows.y : of_rows.x) : s.of_weights[i / 2 % 2];
        totals[i] = fmaf((float)partial[i], scale, totals[i]);
    }
}

INLINE void add_mma_batch(const decoder &d, const block_operands &b, int,
                          total totals[STRIPS][STRIP_SUMS]) {
    partial_scales scales[STRIPS];
    EACH(round, STRIPS / STRIPS_AT_ONCE) {
        int first_strip = round * STRIPS_AT_ONCE;
        mma_sum partials[STRIPS_AT_ONCE][STRIP_SUMS];
        EACH(half, 2) {
            half_fragments a[STRIPS_AT_ONCE];
            EACH(i, STRIPS_AT_ONCE) decode_half(d, b, first_strip + i, half, a[i]);
            EACH(piece, HALF_STEPS / STEPS_AT_ONCE) {
                int first = piece * STEPS_AT_ONCE, step = half * HALF_STEPS + first;
                bool restart = step % GROUP_STEPS == 0;
                multiply(partials, a, STRIPS_AT_ONCE, b, half, first, STEPS_AT_ONCE, restart);
                if ((step + STEPS_AT_ONCE) % GROUP_STEPS != 0) continue;
                int chunk = step * BLOCK_CHUNKS / BLOCK_STEPS;
                EACH(i, STRIPS_AT_ONCE) {
                    int strip = first_strip + i;
                    bool repeats = X_SCALE_IN_SUM && !IS_GATED && strip > 0;
                    scales[strip] = repeats ? scales[0] : read_scales(b, strip, chunk);
                }
                await_multiplies(partials, STRIPS_AT_ONCE, b.rows);
                EACH(i, STRIPS_AT_ONCE)
                    add_partial(scales[first_strip + i], partials[i], totals[first_strip + i]);
            }
        }
    }
}

/* With DEFERS_RELEASE, the next block's MMA has shown that a stage's scales were read. The last has
 * none. */
INLINE void finish_totals(total[STRIPS][STRIP_SUMS], int) {
    if (DEFERS_RELEASE) settle_reads();
}

INLINE float total_value(total sum) {
    return QUANTIZES_X && !FOLDS ? sum * power_of_two(-(VALUE_SHIFT)) : sum;
}
