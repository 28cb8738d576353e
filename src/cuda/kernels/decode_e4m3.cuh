/* Decoder: e4m3 to fp16 or bf16. The bits move to their places in the wider type, subnormals too,
 * and a product makes up for its larger exponent bias. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT (SCALES_F16_OPERAND ? -8 : 0) /* which leaves them under 2 */
#define LIFTED_SCALE_EXPONENT 14
#define REBIAS (EXPONENT_BIAS - 7 + VALUE_SHIFT)

struct decoder {};
INLINE decoder make_decoder(const float *, float) { return {}; }

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(i, 4) {
        uint32_t high_bytes = c.words[i / 2] << (i % 2 ? 0 : 8);
        uint32_t moved =
            and_or(high_bytes >> (11 - MANTISSA_BITS), in_both_halves(0x7F << (MANTISSA_BITS - 3)),
                   high_bytes & SIGN_BITS);
        values[i] = REBIAS ? multiply_pairs(MMA_DTYPE, moved, power_of_two_pair(REBIAS)) : moved;
    }
}
