/* Decoder: integer codes to fp16. A code is ORed into the mantissa of a power of two, at the place
 * that counts 1, and that power and the zero point are then taken off. All is exact. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT (SCALES_F16_OPERAND ? 1 - BITS : 0) /* which leaves them under 2 */
#define LIFTED_SCALE_EXPONENT 14

#define FIELD_SPACING (BITS > 4 ? 8 : BITS == 3 ? 4 : BITS)
/* Fields that start within this many bits all fit in the mantissa, so they share one shift. */
#define WINDOW (((MANTISSA_BITS - BITS) / FIELD_SPACING + 1) * FIELD_SPACING)

struct decoder {};
INLINE decoder make_decoder(const float *, float) { return {}; }

/* The codes at bit `bit` of each half of the word. */
INLINE uint32_t decode_pair(uint32_t word, int bit, uint32_t zero) {
    int place = bit % WINDOW;
    word >>= bit - place;
    uint32_t mask = in_both_halves(((1 << BITS) - 1) << place);
    uint32_t biased = and_or(word, mask, power_of_two_pair(MANTISSA_BITS - place));
    uint32_t bias = power_of_two_pair(MANTISSA_BITS - place + VALUE_SHIFT) + SIGN_BITS +
                    zero * in_both_halves(1 << place);
    return fma_pairs(DECODED_DTYPE, biased, power_of_two_pair(VALUE_SHIFT), bias);
}

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    if (ORDER == ORDER_BYTES) c.words[0] ^= 0x88888888U; /* from two's complement */
    EACH(i, 4) {
        values[i] = decodes_bytes(BITS) ? decode_pair(c.words[i / 2], i % 2 * 8, c.zeros[i / 2])
                                        : decode_pair(c.words[0], c.bit + 4 * i, c.zeros[i / 2]);
    }
}
