/* The activation pass: what it is asked to do, and its arithmetic. */
#ifndef NMM_PORTABLE_ACTIVATIONS_H
#define NMM_PORTABLE_ACTIVATIONS_H

#include "portable/view.h"

#define X_SCALE_COLS 128 /* columns under one activation scale, where a row has several */

/* Which rows of X each expert of a stack has: see NMM_ENDS. */
typedef struct routing {
    const int32_t *ends;
    int64_t expert_bytes;
    int experts;
} routing;

/* Each row of `from` is gathered or smoothed, rotated and quantized into `to`, all optionally.
 *
 * The rotation is the butterflies (a, b) -> (a + b, a - b) at distances 1, 2, 4, ... in that order,
 * then a product with hadamard_factor(), all in fp32. */
typedef struct rows_job {
    view from;              /* floating point; on a GPU, codes too */
    view to;                /* floating point, or codes */
    view scales;            /* with codes: fp32 [rows, 1 or ceil(cols / X_SCALE_COLS)] */
    const int32_t *gather;  /* first, x'[j] = x[gather[j]] */
    const int32_t *scatter; /* last, to[scatter[j]] = x'[j]; floating point only */
    const float *first_factors, *last_factors; /* of each column, before and after the rotation */
    const float *fixed_scale; /* replaces the scale that the row's values would get */
    int hadamard;             /* 0 for none */
    int x_codes;              /* 0, or the dtype to quantize to; int4 may be written as int8 */
    routing routing; /* on a GPU, the arrays above may be those of a stack's first expert */
} rows_job;

PORTABLE float hadamard_factor(int size) { return 1.0F / sqrtf((float)size); }

/* The scale of values whose largest magnitude_bits() is `largest`. */
PORTABLE float activation_scale(uint32_t largest, int x_codes, const float *fixed_scale) {
    if (largest >= F32_INFINITY_BITS) return bits_float(F32_NAN_BITS);
    if (fixed_scale) return *fixed_scale;
    float limit = x_codes == DTYPE_E4M3 ? E4M3_MAX : x_codes == DTYPE_I8 ? 127.5F : 7.5F;
    return bits_float(largest) / limit;
}

/* Clamps to whole bounds and rounds half to even. The sum rounds as rintf does, and vectorizes. */
PORTABLE int round_clamped(float value, float low, float high) {
    const float shifter = 12582912.0F; /* 1.5 * 2^23 */
    return (int)(float_bits(lesser(greater(value, low), high) + shifter) - float_bits(shifter));
}

/* One code, as a byte. */
PORTABLE uint8_t ratio_code(float ratio, int x_codes) {
    if (x_codes == DTYPE_E4M3) return float_to_e4m3(ratio);
    float high = x_codes == DTYPE_I8 ? 127.0F : 7.0F;
    return (uint8_t)round_clamped(ratio, -high - 1, high);
}

#endif
