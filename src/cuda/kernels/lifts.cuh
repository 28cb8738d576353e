/* Keeps the weights that the MMA is given inside its dtype's range, whatever their size.
 *
 * A lift is a power of two, so it changes no rounding. One brings a table's largest entry to
 * 2^LIFTED_TABLE_EXPONENT. Another, for each row of W, brings its largest scale to the decoder's
 * LIFTED_SCALE_EXPONENT. The epilogue takes both out again, in fp32. */
#pragma once
#include DECODER
#include "cuda/kernels/side_values.cuh"
#include "portable/team.h"

#ifndef W_SCALE_IN_DECODER
#define W_SCALE_IN_DECODER 0
#endif
#ifndef LIFTED_SCALE_EXPONENT
#define LIFTED_SCALE_EXPONENT 0
#endif

#define HAS_TABLE (VALUES == VALUES_TABLE || VALUES == VALUES_PAIRS)
#define TABLE_FLOATS (VALUES == VALUES_PAIRS ? 2 << 2 * BITS : 1 << BITS)
#define LIFTS_TABLE (HAS_TABLE && MMA_DTYPE == DTYPE_F16 && !SCALES_ARE_E4M3)
#define LIFTS_SCALES (SCALES_F16_OPERAND || W_SCALE_IN_DECODER)

/* Lifts are held as pairs: in fp16 for scales that stay fp16, and else in bf16. */
#define LIFTS_IN_F16 (SCALES_F16_OPERAND && !SCALES_TO_F16)
#define LIFT_MANTISSA_BITS (LIFTS_IN_F16 ? 10 : 7)
#define LIFT_BIAS (LIFTS_IN_F16 ? 15 : 127)

/* The largest exponent of a lift: that dtype holds it, and fp32 holds what undoes it. */
#define MOST_SCALE_LIFT (SCALES_TO_F16 ? 126 : LIFT_BIAS)

/* fp16 tables and scales that are this few doublings below their aims stay as they are. A weight of
 * ordinary size then has the bits that it has in a dense fp16 matrix, even if it is subnormal. */
#define TABLE_SLACK 8
#define SCALE_SLACK (LIFTS_TABLE && LIFTS_IN_F16 ? 13 : 0)

INLINE int beyond_slack(int lift, uint32_t slack) { return (uint32_t)lift <= slack ? 0 : lift; }

INLINE float power_of_two(int exponent) { return bits_float((127 + exponent) << 23); }

/* The exponent of the table's lift. The whole warp calls it. */
INLINE int table_lift(const float *table) {
    if (!LIFTS_TABLE) return 0;
    uint32_t largest = 0;
    EACH(i, (TABLE_FLOATS + 31) / 32)
        largest = max(largest, magnitude_bits(table[(32 * i + lane_id()) % TABLE_FLOATS]));
    int lift = LIFTED_TABLE_EXPONENT - ((int)(team_max(largest, 32) >> 23) - 127);
    return beyond_slack(min(lift, 126), TABLE_SLACK);
}

/* e4m3 scales are only shifted into the MMA's dtype, and the table makes up for its larger bias. */
INLINE float table_factor(int lift) {
    return power_of_two(SCALES_ARE_E4M3 ? EXPONENT_BIAS - 7 : lift);
}

INLINE uint32_t request_max_scale_exponent(const product_arguments &p, weight_pointers w, int n) {
    return LIFTS_SCALES ? request_byte(w.max_scale_exponents + min(n, p.n - 1)) : 0;
}

/* The exponent of the lift of that row's scales. */
INLINE int scale_lift(uint32_t max_scale_exponent) {
    if (!LIFTS_SCALES) return 0;
    int lift = min(LIFTED_SCALE_EXPONENT + 127 - (int)max_scale_exponent, MOST_SCALE_LIFT);
    return SCALE_SLACK ? beyond_slack(lift, SCALE_SLACK) : lift;
}

/* Of a thread's rows of a tile. */
typedef struct requested_lifts {
    uint32_t max_scale_exponents[STRIPS][2];
} requested_lifts;

typedef struct tile_lifts {
    int of_table;
    uint32_t of_scales[STRIPS];
} tile_lifts;

INLINE requested_lifts request_lifts(const product_arguments &p, tile t, warp_coord warp) {
    requested_lifts r;
    EACH(strip, STRIPS)
        EACH(row, 2) {
            r.max_scale_exponents[strip][row] =
                request_max_scale_exponent(p, t.weight, thread_column(p, t, warp, strip, row));
        }
    return r;
}

INLINE tile_lifts receive_lifts(int of_table, const requested_lifts &r) {
    tile_lifts lifts = {of_table};
    EACH(strip, STRIPS) {
        uint32_t pair = 0;
        EACH(row, 2) {
            int biased = LIFT_BIAS + scale_lift(r.max_scale_exponents[strip][row]);
            pair |= biased << LIFT_MANTISSA_BITS << 16 * row;
        }
        lifts.of_scales[strip] = LIFTS_SCALES ? kept(pair) : pair;
    }
    return lifts;
}

/* From the MMA's operands back to W's values, given the exponents of a row's lifts. */
INLINE float unlift(int of_table, int of_scales) {
    return power_of_two(-of_table) * power_of_two(-(VALUE_SHIFT + of_scales));
}

/* For the thread's row `row` of a strip. */
INLINE float row_unlift(const tile_lifts &lifts, int strip, int row) {
    int biased = (lifts.of_scales[strip] >> 16 * row & 0xFFFF) >> LIFT_MANTISSA_BITS;
    return unlift(lifts.of_table, biased - LIFT_BIAS);
}

/* What the first MMA waits for, beside its stage. */
INLINE void prefetch_lifts(const product_arguments &p, tile t) {
    if (HAS_TABLE) prefetch_line(t.weight.table);
    EACH(row, LIFTS_SCALES ? TILE_BLOCKS : 0) {
        if (row < t.blocks)
            prefetch_line(t.weight.max_scale_exponents + row_of_blocks(p, t, row) * BLOCK_ROWS);
    }
}
