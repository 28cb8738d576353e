/* Decoder: integer codes to fp16 or bf16. A code is ORed into the mantissa of a power of two, at
 * the place that counts 1, and that power and the zero point are then taken off. All is exact. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT (NARROWS_SCALES ? 1 - BITS : 0)

#define FIELD_BITS (BITS < MANTISSA_BITS ? BITS : MANTISSA_BITS)
#define FIELD_SPACING (BITS == 3 ? 4 : BITS)
/* Fields that start within this many bits all fit in the mantissa, so they share one shift. */
#define WINDOW (((MANTISSA_BITS - FIELD_BITS) / FIELD_SPACING + 1) * FIELD_SPACING)

struct decoder {};
INLINE decoder make_decoder(const product_arguments &) { return {}; }

/* bf16 holds only 7 bits that way. It takes the top bit as 128 or 256 in the exponent. */
INLINE uint32_t decode_wide_pair(uint32_t word, uint32_t zero) {
    uint32_t base = power_of_two_pair(7), one = power_of_two_pair(0);
    uint32_t low = and_or(word, 0x007F007FU, base);
    uint32_t top_less_256 = (~word & 0x00800080U) | base | SIGN_BITS;
    uint32_t less_128 = fma_pairs(MMA_DTYPE, low, one, top_less_256);
    if (!HAS_ZEROS) return less_128;
    float rest = 128 - (int)zero;
    return fma_pairs(MMA_DTYPE, less_128, one, round_pair(MMA_DTYPE, rest, rest));
}

/* The codes at bit `bit` of each half of the word. */
INLINE uint32_t decode_pair(uint32_t word, int bit, uint32_t zero) {
    int place = bit % WINDOW;
    word >>= bit - place;
    if (FIELD_BITS < BITS) return decode_wide_pair(word, zero);
    uint32_t mask = in_both_halves(((1 << BITS) - 1) << place);
    uint32_t biased = and_or(word, mask, power_of_two_pair(MANTISSA_BITS - place));
    uint32_t bias = power_of_two_pair(MANTISSA_BITS - place + VALUE_SHIFT) + SIGN_BITS +
                    zero * in_both_halves(1 << place);
    return fma_pairs(MMA_DTYPE, biased, power_of_two_pair(VALUE_SHIFT), bias);
}

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(i, 4) {
        values[i] = BITS == 8 ? decode_pair(c.words[i / 2], i % 2 * 8, c.zero)
                              : decode_pair(c.words[0], c.bit + 4 * i, c.zero);
    }
}
