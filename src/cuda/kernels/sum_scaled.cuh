/* Summer: the MMA adds up one group, or one block, which is then scaled and added to an fp32 total.
 * Integer weights cannot take their group scales any other way; fp8's MMA keeps too few bits for a
 * long sum; and at small M there are fewer sums to scale than weights. */
#pragma once
#include MULTIPLIER

typedef float total;
#define BLOCK_SPANS 1

#define GROUP_STEPS (BLOCK_STEPS / (BLOCK_GROUPS ? BLOCK_GROUPS : 1))
#define STEPS_AT_ONCE (GROUP_STEPS < HALF_STEPS ? GROUP_STEPS : HALF_STEPS)
/* Large tiles have registers for the parts of one strip only. */
#define STRIPS_AT_ONCE (STRIPS * TILE_M > 64 ? 1 : STRIPS)

/* They are read while the MMA runs, since the tensor cores stand idle from its end to the next.
 * Those of X take bandwidth from the MMA, so two strips, which lie under one scale, share them. */
static_assert(!ROWS_SHARE_SCALES || STRIPS <= 2, "a scale covers two blocks of rows");
typedef struct part_scales {
    float of_weights[2];
    float2 of_quads[STRIP_QUADS]; /* in their place, where X has scales too */
} part_scales;

INLINE part_scales read_scales(const block_operands &b, int strip, int chunk) {
    part_scales s = {};
    EACH(row, 2) s.of_weights[row] = BLOCK_GROUPS ? block_scale(b, strip, chunk, row) : 1.0F;
    EACH(j, ROWS_SHARE_SCALES ? STRIP_QUADS : 0) {
        float2 of_x = ((const float2 *)(shared + b.x_scales))[4 * j + lane_id() % 4];
        s.of_quads[j] = {of_x.x * s.of_weights[0], of_x.y * s.of_weights[0]};
    }
    return s;
}

INLINE void add_part(const part_scales &s, const mma_sum part[STRIP_SUMS],
                     total totals[STRIP_SUMS]) {
    EACH(i, STRIP_SUMS) {
        float2 of_quad = s.of_quads[i / 4];
        float scale = ROWS_SHARE_SCALES ? (i % 2 ? of_quad.y : of_quad.x) : s.of_weights[i / 2 % 2];
        totals[i] = fmaf((float)part[i], scale, totals[i]);
    }
}

INLINE void add_span(const decoder &d, const block_operands &b, int,
                     total totals[STRIPS][STRIP_SUMS]) {
    part_scales scales[STRIPS];
    EACH(round, STRIPS / STRIPS_AT_ONCE) {
        int first_strip = round * STRIPS_AT_ONCE;
        mma_sum parts[STRIPS_AT_ONCE][STRIP_SUMS];
        EACH(half, 2) {
            half_fragments a[STRIPS_AT_ONCE];
            EACH(i, STRIPS_AT_ONCE) decode_half(d, b, first_strip + i, half, a[i]);
            EACH(batch, HALF_STEPS / STEPS_AT_ONCE) {
                int first = batch * STEPS_AT_ONCE, step = half * HALF_STEPS + first;
                bool restart = step % GROUP_STEPS == 0;
                multiply(parts, a, STRIPS_AT_ONCE, b, half, first, STEPS_AT_ONCE, restart);
                if ((step + STEPS_AT_ONCE) % GROUP_STEPS != 0) continue;
                int chunk = step * BLOCK_CHUNKS / BLOCK_STEPS;
                EACH(i, STRIPS_AT_ONCE) {
                    int strip = first_strip + i;
                    bool repeats = ROWS_SHARE_SCALES && strip > 0;
                    scales[strip] = repeats ? scales[0] : read_scales(b, strip, chunk);
                }
                await_multiplies(parts, STRIPS_AT_ONCE);
                EACH(i, STRIPS_AT_ONCE)
                    add_part(scales[first_strip + i], parts[i], totals[first_strip + i]);
            }
        }
    }
}

/* With LAGS, the next block's MMA has shown that a stage's scales were read. The last has none. */
INLINE void finish_totals(total[STRIPS][STRIP_SUMS]) {
    if (LAGS) settle_reads();
}

INLINE float total_value(total sum) { return QUANTIZES_X ? sum * value_factor() : sum; }
