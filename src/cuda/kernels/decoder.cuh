/* What every decoder is given. A decoder defines:
 *
 *   struct decoder         its tables, from make_decoder(), which all consumers call together with
 *                          W's table and its lift
 *   decode_chunk()         one thread's 8 codes of a row, as CHUNK_REGISTERS of DECODED_DTYPE
 *   VALUE_SHIFT            those are the values times 2^VALUE_SHIFT
 *   W_SCALE_IN_DECODER     optional: and times the group's scale
 *   DECODES_TO_INT8        optional: they are folded already, and fill two registers
 *   LIFTED_SCALE_EXPONENT  where lifts.cuh lifts scales: the largest that cannot overflow
 */
#pragma once
#include "cuda/kernels/tile.cuh"

#define DECODED_DTYPE (FOLDS ? DTYPE_F16 : MMA_DTYPE)
#define CHUNK_REGISTERS (FOLDS ? 4 : HALF_STEPS)

typedef struct chunk_codes {
    uint32_t words[2]; /* one word of nibbles, or two of bytes */
    int bit;           /* where a code starts in its nibble; a constant */
    uint32_t zeros[2]; /* the zero point of each half */
    uint32_t
        scales[2]; /* of each half, with W_SCALE_IN_OPERAND: lifted, of the thread's two rows */
    int row;       /* which of those; a constant */
} chunk_codes;

#define MANTISSA_BITS (DECODED_DTYPE == DTYPE_F16 ? 10 : 7)
#define EXPONENT_BIAS (DECODED_DTYPE == DTYPE_F16 ? 15 : 127)
#define SIGN_BITS 0x80008000U
#define HALF_SHIFTER                                                                               \
    0x66006600U /* 1536 in fp16: a sum with it has 512 + an integer as its mantissa */

/* e4m3 scales are only shifted into that dtype, and the table makes up for its larger bias. */
#define SHIFTS_SCALES (SCALES_ARE_E4M3 && !FOLDS)
/* Others may be used as they are stored, unless there is arithmetic to do on them first. */
#define COMPUTES_SCALES (FOLDS || HAS_OFFSETS || SUPER_SCALES)
/* Scales that may leave fp16's range multiply such operands. They may have to be narrowed too. */
#define SCALES_F16_OPERAND                                                                         \
    (FOLDS || (W_SCALE_IN_OPERAND && MMA_DTYPE == DTYPE_F16 && !SHIFTS_SCALES))
#define SCALES_TO_F16 (SCALES_F16_OPERAND && (W_SCALE_DTYPE != DTYPE_F16 || COMPUTES_SCALES))

/* A table and its scales share fp16's exponents about evenly. */
#define LIFTED_TABLE_EXPONENT 6

INLINE uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001U; }

INLINE uint32_t power_of_two_pair(int exponent) {
    return in_both_halves((EXPONENT_BIAS + exponent) << MANTISSA_BITS);
}
