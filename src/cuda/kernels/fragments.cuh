/* From a packed block in shared memory to the MMA's A fragments, through the decoder. */
#pragma once
#include "cuda/kernels/block.cuh"

typedef uint32_t half_fragments[HALF_STEPS][4];

#define HAS_UPPER_BITS (BITS == 5 || BITS == 6)
#define ROUNDS_TO_INT8 (FOLDS && MMA_IS_INTEGER)
#define INT8_SHIFTER 0x66006600U /* 1536 in fp16: a sum with it has its int8 in the low byte */

INLINE chunk_codes widened(int chunk, uint32_t lower, uint32_t upper) {
    return {{widen_to_bytes(BITS, chunk, 0, lower, upper),
             widen_to_bytes(BITS, chunk, 1, lower, upper)}};
}

/* codes[chunk][row], for the two chunks of half a block. */
INLINE void load_codes(const block_operands &b, int strip, int half, chunk_codes codes[2][2]) {
    uint32_t cell = strip_block(b, strip) + b.lane.cell, words[4][2];
    if (BITS == 2) load_2_matrices(words[0], cell + half * CELL_STRIDE);
    else load_4_matrices(words[0], cell + (BITS == 3 ? 0 : BITS == 8 ? 4 : 2) * half * CELL_STRIDE);
    if (HAS_UPPER_BITS) load_2_matrices(words[2], cell + upper_cell(BITS, 2 * half) * CELL_STRIDE);
    if (BITS == 3 && half == 1) load_2_matrices(words[2], cell + 2 * CELL_STRIDE);
    if (BITS == 8) load_4_matrices(words[2], cell + (4 * half + 2) * CELL_STRIDE);

    EACH(chunk, 2)
        EACH(row, 2) {
            chunk_codes &c = codes[chunk][row];
            if (BITS == 2) c = {{words[0][row]}, 2 * chunk};
            else if (BITS == 8) c = {{words[2 * chunk][row], words[2 * chunk + 1][row]}};
            else if (HAS_UPPER_BITS)
                c = widened(2 * half + chunk, words[chunk][row], words[2][row]);
            else if (BITS == 4 || half == 0) c = {{words[chunk][row]}};
            else if (chunk == 0) c = {{words[2][row]}};
            else c = {{gather_spare_bits(words[0][row], words[1][row], words[2][row])}};
            uint32_t zero_at = ZEROS_IN_BLOCK + thread_slot(b, group_of(2 * half + chunk), row);
            c.zero = HAS_ZEROS ? shared[strip_block(b, strip) + zero_at] : 1 << (BITS - 1);
            EACH(i, 2) c.scales[i] = b.scales[strip][group_of(2 * half + chunk, i)];
            c.row = row;
        }
}

INLINE uint32_t scale_pair(const block_operands &b, int strip, int group, int row, uint32_t pair) {
    uint32_t factor = repeat_half(b.scales[strip][group], row);
    if (HAS_OFFSETS) {
        pair = fma_pairs(DECODED_DTYPE, pair, factor, repeat_half(b.centres[strip][group], row));
        if (!ROUNDS_TO_INT8) return pair;
        factor = power_of_two_pair(0);
    }
    return ROUNDS_TO_INT8 ? fma_pairs(DTYPE_F16, pair, factor, INT8_SHIFTER)
                          : multiply_pairs(DECODED_DTYPE, pair, factor);
}

/* From four pairs to two words of bytes. ORDER_BYTES gives them in the order of the columns. The
 * others give a thread the columns of a 16-bit MMA, so X comes as CODES_FOR_FOLDING. */
INLINE void narrow_to_bytes(uint32_t values[4]) {
    bool in_order = ORDER == ORDER_BYTES;
    uint32_t words[2];
    EACH(i, 2) {
        uint32_t low = values[in_order ? i : 2 * i], high = values[in_order ? 2 + i : 2 * i + 1];
        words[i] = MMA_IS_INTEGER ? pick_bytes(low, high, in_order ? 0x6240 : 0x6420)
                                  : pairs_to_e4m3(low, high);
    }
    EACH(i, 2) values[i] = in_order && !MMA_IS_INTEGER ? pick_bytes(words[i], 0, 0x3120) : words[i];
}

INLINE void decode_half(const decoder &d, const block_operands &b, int strip, int half,
                        half_fragments a) {
    if (A_FROM_SMEM) { /* the MMA needs only their place */
        a[0][0] = strip_block(b, strip);
        return;
    }
    chunk_codes codes[2][2];
    load_codes(b, strip, half, codes);
    EACH(chunk, 2)
        EACH(row, 2) {
            uint32_t values[CHUNK_REGISTERS];
            decode_chunk(d, codes[chunk][row], values);
            EACH(i, (W_SCALE_IN_OPERAND && !W_SCALE_IN_DECODER) || FOLDS ? CHUNK_REGISTERS : 0)
                values[i] = scale_pair(b, strip, group_of(2 * half + chunk, i / 2), row, values[i]);
            if (FOLDS) narrow_to_bytes(values);
            EACH(i, HALF_STEPS) {
                int in_row = chunk * HALF_STEPS + i;
                a[in_row / 2][in_row % 2 * 2 + row] = values[i];
            }
        }
}
