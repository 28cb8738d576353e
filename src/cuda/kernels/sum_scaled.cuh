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

INLINE void add_part(const block_operands &b, int strip, int chunk, const mma_sum part[STRIP_SUMS],
                     total totals[STRIP_SUMS]) {
    float scales[2];
    EACH(row, 2) scales[row] = BLOCK_GROUPS ? block_scale(b, strip, chunk, row) : 1.0F;
    EACH(j, STRIP_QUADS) {
        float2 of_x = {};
        if (ROWS_SHARE_SCALES)
            of_x = ((const float2 *)(shared + b.x_scales))[4 * j + lane_id() % 4];
        EACH(i, 4) {
            float scale = ROWS_SHARE_SCALES ? (i % 2 ? of_x.y : of_x.x) * scales[0] : scales[i / 2];
            totals[4 * j + i] = fmaf((float)part[4 * j + i], scale, totals[4 * j + i]);
        }
    }
}

INLINE void add_span(const decoder &d, const block_operands &b, int,
                     total totals[STRIPS][STRIP_SUMS]) {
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
                await_multiplies(parts, STRIPS_AT_ONCE);
                int chunk = step * BLOCK_CHUNKS / BLOCK_STEPS;
                EACH(i, STRIPS_AT_ONCE) {
                    int strip = first_strip + i;
                    add_part(b, strip, chunk, parts[i], totals[strip]);
                }
            }
        }
    }
}

INLINE void finish_totals(total[STRIPS][STRIP_SUMS]) {}
INLINE float total_value(total sum) { return sum * value_factor(); }
