/* Keeps the weights that the MMA is given inside its dtype's range, whatever their size.
 *
 * A lift is a power of two, so it changes no rounding. One brings a table's largest entry to
 * 2^LIFTED_TABLE_EXPONENT. Another, for each row of W, brings its largest scale to the decoder's
 * LIFTED_SCALE_EXPONENT. The epilogue takes both out again, in fp32.
 *
 * With FOLDS, W is rounded anyway, and has no bit to spare. The lifts are then no powers of two:
 * they bring the table's largest entry to 1, and a row's largest scale to FOLDED_TOP. */
#pragma once
#include DECODER
#include "cuda/kernels/side_values.cuh"
#include "portable/team.h"

#ifndef W_SCALE_IN_DECODER
#define W_SCALE_IN_DECODER 0
#endif
#ifndef DECODES_TO_INT8
#define DECODES_TO_INT8 0
#endif
#ifndef LIFTED_SCALE_EXPONENT
#define LIFTED_SCALE_EXPONENT 0
#endif

#define HAS_TABLE (VALUES == VALUES_TABLE || VALUES == VALUES_PAIRS)
#define TABLE_FLOATS (VALUES == VALUES_PAIRS ? 2 << 2 * BITS : 1 << BITS)
#define LIFTS_TABLE (HAS_TABLE && DECODED_DTYPE == DTYPE_F16 && !SHIFTS_SCALES)
#define LIFTS_SCALES (SCALES_F16_OPERAND || W_SCALE_IN_DECODER)
#define READS_MAX_SCALES (LIFTS_SCALES && (BLOCK_GROUPS || HAS_ZEROS))
#define FOLDED_TOP                                                                                 \
    (MMA_IS_INTEGER ? 126.5F : E4M3_MAX) /* int8 would wrap, so it leaves a margin                 \
                                          */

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

INLINE float reciprocal(float lift) {
    return FOLDS ? 1 / lift : bits_float((254 << 23) - float_bits(lift));
}

/* The whole warp calls it. */
INLINE float table_lift(const float *table) {
    if (!LIFTS_TABLE) return 1;
    uint32_t largest = 0;
    EACH(i, (TABLE_FLOATS + 31) / 32)
        largest = max(largest, magnitude_bits(table[(32 * i + lane_id()) % TABLE_FLOATS]));
    largest = team_max(largest, 32);
    if (FOLDS) return 1 / greater(bits_float(largest), 0x1p-126F);
    int lift = LIFTED_TABLE_EXPONENT - ((int)(largest >> 23) - 127);
    return power_of_two(beyond_slack(min(lift, 126), TABLE_SLACK));
}

INLINE float table_factor(float lift) {
    return SHIFTS_SCALES ? power_of_two(EXPONENT_BIAS - 7) : lift;
}

/* As a bf16. */
INLINE uint32_t request_max_scale(const product_arguments &p, weight_pointers w, int n) {
    return READS_MAX_SCALES ? request_half(w.max_scales + 2U * min(n, p.n - 1)) : 127 << 7;
}

/* The bits of the lift of that row's scales. */
INLINE uint32_t scale_lift(uint32_t max_scale) {
    if (FOLDS) return float_bits(FOLDED_TOP / greater(bf16_to_float(max_scale), 0x1p-118F)) >> 16;
    int lift = min(LIFTED_SCALE_EXPONENT + 127 - (int)(max_scale >> 7), MOST_SCALE_LIFT);
    if (SCALE_SLACK) lift = beyond_slack(lift, SCALE_SLACK);
    return (LIFT_BIAS + (LIFTS_SCALES ? lift : 0)) << LIFT_MANTISSA_BITS;
}

/* Of a thread's rows of a tile. */
typedef struct requested_lifts {
    uint32_t max_scales[STRIPS][2];
} requested_lifts;

typedef struct tile_lifts {
    float of_table;
    uint32_t of_scales[STRIPS];
} tile_lifts;

INLINE requested_lifts request_lifts(const product_arguments &p, tile t, warp_coord warp) {
    requested_lifts r;
    EACH(strip, STRIPS)
        EACH(row, 2) {
            r.max_scales[strip][row] =
                request_max_scale(p, t.weight, thread_column(p, t, warp, strip, row));
        }
    return r;
}

INLINE tile_lifts receive_lifts(float of_table, const requested_lifts &r) {
    tile_lifts lifts = {of_table};
    EACH(strip, STRIPS) {
        uint32_t pair = 0;
        EACH(row, 2) pair |= scale_lift(r.max_scales[strip][row]) << 16 * row;
        lifts.of_scales[strip] = LIFTS_SCALES ? kept(pair) : pair;
    }
    return lifts;
}

/* From the MMA's operands back to W's values, given a row's lifts. */
INLINE float unlift(float of_table, uint32_t of_scales) {
    if (FOLDS)
        return reciprocal(of_table) * (power_of_two(-(VALUE_SHIFT)) / bf16_to_float(of_scales));
    int exponent = (int)(of_scales >> LIFT_MANTISSA_BITS) - LIFT_BIAS;
    return reciprocal(of_table) * power_of_two(-(VALUE_SHIFT + exponent));
}

/* For the thread's row `row` of a strip. */
INLINE float row_unlift(const tile_lifts &lifts, int strip, int row) {
    return unlift(lifts.of_table, lifts.of_scales[strip] >> 16 * row & 0xFFFF);
}

/* What the first MMA waits for, beside its stage. */
INLINE void prefetch_lifts(const product_arguments &p, tile t) {
    if (HAS_TABLE) prefetch_line(t.weight.table);
    EACH(row, READS_MAX_SCALES ? TILE_BLOCKS : 0) {
        if (row < t.blocks)
            prefetch_line(t.weight.max_scales + row_of_blocks(p, t, row) * BLOCK_ROWS * 2);
    }
}
