/* Conversions between fp32 and the narrow floating-point types. All round half to even. */
#ifndef NMM_PORTABLE_NUMBERS_H
#define NMM_PORTABLE_NUMBERS_H

#include "portable/base.h"

#define E4M3_MAX 448.0F
#define E2M1_MAX 6.0F
#define F32_INFINITY_BITS 0x7F800000U
#define F32_NAN_BITS 0x7FC00000U

PORTABLE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Orders as the magnitudes do, with NaN above infinity, so an integer maximum keeps a NaN. */
PORTABLE uint32_t magnitude_bits(float value) { return float_bits(value) & 0x7FFFFFFFU; }
PORTABLE bool is_finite(float value) { return magnitude_bits(value) < F32_INFINITY_BITS; }

/* A NaN in `a` gives `b`, which is never one. Unlike fminf and fmaxf, these vectorize on CPUs. */
#ifdef __CUDACC_RTC__
PORTABLE float lesser(float a, float b) { return fminf(a, b); }
PORTABLE float greater(float a, float b) { return fmaxf(a, b); }
#else
PORTABLE float lesser(float a, float b) { return a < b ? a : b; }
PORTABLE float greater(float a, float b) { return a > b ? a : b; }
#endif

/* Zero under a scale that is zero or NaN. */
SELDOM_ON_GPU float ratio_to(float scale, float value) { return scale > 0 ? value / scale : 0.0F; }

/* Eight such ratios. Where they are `bounded` far from overflow, a GPU gets IEEE's quotients from
 * one reciprocal: a product, and a correction by its exact remainder. */
PORTABLE void ratios_to(float scale, bool bounded, const float values[8], float ratios[8]) {
#ifdef __CUDACC_RTC__
    if (bounded && scale > 0x1p-60F && scale < 0x1p60F) {
        float inverse = 1.0F / scale;
        EACH(i, 8) {
            float near = values[i] * inverse;
            ratios[i] = fmaf(-fmaf(near, scale, -values[i]), inverse, near);
        }
        return;
    }
#endif
    (void)bounded;
    EACH(i, 8) ratios[i] = ratio_to(scale, values[i]);
}

/* The code of a magnitude, given as fp32 bits, in a type with subnormals and no overflow. */
PORTABLE uint32_t narrow_magnitude(uint32_t magnitude, int mantissa_bits, int bias) {
    int dropped = 23 - mantissa_bits;
    /* Adding a number whose last place is the subnormal step makes the adder do the rounding. */
    uint32_t step = (uint32_t)(128 - bias + dropped) << 23;
    uint32_t subnormal = float_bits(bits_float(magnitude) + bits_float(step)) - step;
    uint32_t rebased = magnitude - ((uint32_t)(127 - bias) << 23);
    uint32_t normal = (rebased + (1U << (dropped - 1)) - 1 + (rebased >> dropped & 1)) >> dropped;
    return magnitude < (uint32_t)(128 - bias) << 23 ? subnormal : normal;
}

/* The inverse. It forms no fp32 subnormal, which is slow on CPUs and which a caller may flush. */
PORTABLE float widen_magnitude(uint32_t code, int mantissa_bits, int bias) {
    float subnormal = (float)(int)code * bits_float((uint32_t)(128 - bias - mantissa_bits) << 23);
    float normal = bits_float((code << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
    return code >> mantissa_bits ? normal : subnormal;
}

PORTABLE float bf16_to_float(uint32_t code) { return bits_float(code << 16); }

PORTABLE float f16_to_float(uint32_t code) {
#ifdef __CUDACC_RTC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)code));
    return value;
#else
    uint32_t magnitude = code & 0x7FFF;
    uint32_t bits = magnitude >= 0x7C00 ? F32_INFINITY_BITS | magnitude << 13
                                        : float_bits(widen_magnitude(magnitude, 10, 15));
    return bits_float(bits | (code & 0x8000) << 16);
#endif
}

PORTABLE float e4m3_to_float(uint32_t code) {
    uint32_t magnitude = code & 0x7F;
    uint32_t bits = magnitude == 0x7F ? F32_NAN_BITS : float_bits(widen_magnitude(magnitude, 3, 7));
    return bits_float(bits | (code & 0x80) << 24);
}

/* Every NaN becomes 0x7FFF, as on the GPU. */
PORTABLE uint16_t float_to_bf16(float value) {
#ifdef __CUDACC_RTC__
    uint16_t code;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
#else
    uint32_t bits = float_bits(value);
    uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(magnitude_bits(value) > F32_INFINITY_BITS ? 0x7FFF : rounded);
#endif
}

PORTABLE uint16_t float_to_f16(float value) {
#ifdef __CUDACC_RTC__
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
#else
    uint32_t magnitude = magnitude_bits(value), code = narrow_magnitude(magnitude, 10, 15);
    code = (code < 0x7C00 ? code : 0x7C00) | (float_bits(value) >> 16 & 0x8000);
    return (uint16_t)(magnitude > F32_INFINITY_BITS ? 0x7FFF : code);
#endif
}

/* Saturates at 448. `value` is not NaN. */
PORTABLE uint8_t float_to_e4m3(float value) {
#if defined(__CUDACC_RTC__) && ARCH >= 89
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    return (uint8_t)pair;
#else
    uint32_t code = narrow_magnitude(magnitude_bits(value), 3, 7);
    return (uint8_t)((code < 0x7E ? code : 0x7E) | (float_bits(value) >> 24 & 0x80));
#endif
}

/* Saturates at 6. `value` is not NaN. */
PORTABLE int float_to_e2m1(float value) {
    uint32_t code = narrow_magnitude(magnitude_bits(value), 1, 1);
    return (int)((code < 7 ? code : 7) | (float_bits(value) >> 28 & 8));
}

/* Its least value, 2^-127, is an fp32 subnormal. */
PORTABLE float e8m0_to_float(uint32_t code) { return bits_float(code ? code << 23 : 1U << 22); }
/* Rounds down. What is not finite becomes 255. */
PORTABLE uint8_t float_to_e8m0(float value) { return (uint8_t)(magnitude_bits(value) >> 23); }

/* Element `index` of an array of fp32, fp16 or bf16. */
PORTABLE float load_float(const void *data, int dtype, int64_t index) {
    if (dtype == DTYPE_F32) return ((const float *)data)[index];
    uint16_t code = ((const uint16_t *)data)[index];
    return dtype == DTYPE_F16 ? f16_to_float(code) : bf16_to_float(code);
}

PORTABLE void store_float(void *data, int dtype, int64_t index, float value) {
    if (dtype == DTYPE_F32) ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = dtype == DTYPE_F16 ? float_to_f16(value) : float_to_bf16(value);
}

/* The same for a weight's scales, which may also be bytes. */
PORTABLE float load_scale(const void *data, int dtype, int64_t index) {
    if (dtype_is_float(dtype)) return load_float(data, dtype, index);
    uint8_t code = ((const uint8_t *)data)[index];
    if (dtype == DTYPE_I8) return (float)(int8_t)code;
    return dtype == DTYPE_E4M3 ? e4m3_to_float(code) : e8m0_to_float(code);
}

PORTABLE void store_scale(void *data, int dtype, int64_t index, float value) {
    if (dtype_is_float(dtype)) store_float(data, dtype, index, value);
    else if (dtype == DTYPE_I8) ((int8_t *)data)[index] = (int8_t)value;
    else
        ((uint8_t *)data)[index] =
            dtype == DTYPE_E4M3 ? float_to_e4m3(value) : float_to_e8m0(value);
}

/* The step between a dtype's subnormals, and its largest finite value. */
PORTABLE float least_in_dtype(int dtype) {
    return dtype == DTYPE_F16 ? 0x1p-24F : dtype == DTYPE_BF16 ? 0x1p-133F : 0x1p-149F;
}

PORTABLE float largest_in_dtype(int dtype) {
    return dtype == DTYPE_F16 ? 65504.0F : dtype == DTYPE_BF16 ? 0x1.FEp127F : 0x1.FFFFFEp127F;
}

PORTABLE float round_to_dtype(float value, int dtype) {
    if (dtype == DTYPE_F16) return f16_to_float(float_to_f16(value));
    return dtype == DTYPE_BF16 ? bf16_to_float(float_to_bf16(value)) : value;
}

#endif
