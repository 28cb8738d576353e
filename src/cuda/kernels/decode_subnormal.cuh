/* Decoder: integer codes to bf16. Left in the low byte of a bf16, a code is that many of the least
 * subnormal, so a mask isolates it, and one FMA takes off the zero point exactly. An implied zero
 * point is a power of two, whose product with a scale is exact: then that FMA applies the scale
 * too. This matters since each instruction takes register bandwidth from the tensor cores. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define LEAST_EXPONENT (1 - EXPONENT_BIAS - MANTISSA_BITS)
#define W_SCALE_IN_DECODER (W_SCALE_IN_OPERAND && !HAS_ZEROS && !HAS_OFFSETS)
/* No bf16 is large enough to bring such a code up to its value. A lifted scale does what it can. */
#define VALUE_SHIFT (LEAST_EXPONENT + (W_SCALE_IN_DECODER ? 0 : EXPONENT_BIAS))
#define LIFTED_SCALE_EXPONENT EXPONENT_BIAS

struct decoder {};
INLINE decoder make_decoder(const float *, float) { return {}; }

INLINE uint32_t times(uint32_t a, uint32_t b) { return multiply_pairs(DTYPE_BF16, a, b); }

/* The codes at bit `bit` of each half of the word. */
INLINE uint32_t decode_pair(chunk_codes c, int half, uint32_t word, int bit) {
    uint32_t scales = c.scales[half];
    int place = bit % 8;
    uint32_t codes = word >> (bit - place) & in_both_halves(((1 << BITS) - 1) << place);
    uint32_t less_zero = in_both_halves(c.zeros[half]) + SIGN_BITS;
    if (!W_SCALE_IN_DECODER) {
        uint32_t offset = HAS_ZEROS ? times(power_of_two_pair(EXPONENT_BIAS), less_zero)
                                    : power_of_two_pair(BITS - 1 + VALUE_SHIFT) + SIGN_BITS;
        return fma_pairs(DTYPE_BF16, codes, power_of_two_pair(EXPONENT_BIAS - place), offset);
    }
    uint32_t factor = place ? times(scales, power_of_two_pair(-place)) : scales;
    return fma_pairs(DTYPE_BF16, codes, repeat_half(factor, c.row),
                     repeat_half(times(scales, less_zero), c.row));
}

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(i, 4) {
        values[i] = decodes_bytes(BITS) ? decode_pair(c, i / 2, c.words[i / 2], i % 2 * 8)
                                        : decode_pair(c, i / 2, c.words[0], c.bit + 4 * i);
    }
}
