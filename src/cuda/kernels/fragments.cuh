/* From a packed block in shared memory to the MMA's A fragments, through the decoder. */
#pragma once
#include "cuda/kernels/lifts.cuh"

typedef uint32_t half_fragments[HALF_STEPS][4];

/* Where a thread reads, in every block. */
typedef struct lane_places {
    uint32_t cell; /* that it names to ldmatrix */
    uint32_t row;  /* the first of its two */
} lane_places;

INLINE lane_places places_of(warp_coord warp) {
    int lane = lane_id();
    return {kept((warp.first_row + lane % 16) * CELL_BYTES + lane / 16 * CELL_STRIDE),
            kept(warp.first_row + lane / 4)};
}

/* One block of K, as a consumer warp finds it in a stage. */
typedef struct block_operands {
    uint32_t x;       /* the warpgroup's first swizzle tile */
    int first_step;   /* of the block, from there; a constant */
    uint32_t weights; /* the block of the warp's first strip */
    lane_places lane;
    uint32_t x_scales;
    int rows;                                  /* of X to multiply; a constant */
    uint32_t scales[STRIPS][2 * BLOCK_CHUNKS]; /* of each group, as chunk_codes takes them */
} block_operands;

INLINE uint32_t strip_block(const block_operands &b, int strip) {
    return b.weights + strip * STAGE_BLOCKS * BLOCK_BYTES;
}

INLINE int group_of(int chunk, int half_chunk = 0) {
    return (2 * chunk + half_chunk) * BLOCK_GROUPS / (2 * BLOCK_CHUNKS);
}

/* Where the block keeps the scale and the zero of a group of the thread's row `row`, 0 or 1. */
INLINE int thread_slot(const block_operands &b, int group, int row) {
    return W_SCALE_ROWS > 1 ? 0 : slot_in_block(W_SCALE_DTYPE, group, b.lane.row + 8 * row);
}

INLINE const uint8_t *block_scales(const block_operands &b, int strip) {
    return shared + strip_block(b, strip) + SCALES_IN_BLOCK;
}

INLINE float block_scale(const block_operands &b, int strip, int group, int row) {
    return load_scale(block_scales(b, strip), W_SCALE_DTYPE, thread_slot(b, group, row));
}

/* Of both rows: e8m0 as bf16, or e4m3 as table_factor() expects. Four groups share two loads. */
INLINE uint32_t byte_scales_of_rows(const block_operands &b, int strip, int group) {
    uint32_t fours[2];
    EACH(row, 2)
        fours[row] = *(const uint32_t *)(block_scales(b, strip) + thread_slot(b, group & -4, row));
    uint32_t twos = pick_bytes(fours[0], fours[1], group & 2 ? 0x7632 : 0x5410);
    int place = SCALES_ARE_E4M3 ? MANTISSA_BITS - 3 : 7;
    uint32_t pair =
        (group % 2 ? twos >> (8 - place) : twos << place) & in_both_halves(0xFF << place);
    return SCALES_ARE_E4M3 ? pair : larger_bf16_pairs(pair, in_both_halves(1 << 6)); /* 2^-127 */
}

INLINE uint32_t scales_of_rows(const block_operands &b, int strip, int group, uint32_t lifts) {
    uint32_t pair;
    if (W_SCALE_DTYPE == MMA_DTYPE) {
        const uint16_t *scales = (const uint16_t *)block_scales(b, strip);
        pair =
            pick_bytes(scales[thread_slot(b, group, 0)], scales[thread_slot(b, group, 1)], 0x5410);
    } else if (!IS_FLOAT(W_SCALE_DTYPE)) {
        pair = byte_scales_of_rows(b, strip, group);
        if (!SCALES_TO_F16) return pair;
        pair = multiply_pairs(DTYPE_BF16, pair, lifts);
        return round_pair(MMA_DTYPE, bits_float(pair << 16), bits_float(pair & 0xFFFF0000U));
    } else {
        float scales[2];
        EACH(row, 2) {
            scales[row] = block_scale(b, strip, group, row);
            if (SCALES_TO_F16) scales[row] *= bf16_to_float(lifts >> 16 * row);
        }
        pair = round_pair(MMA_DTYPE, scales[0], scales[1]);
    }
    return LIFTS_SCALES && !SCALES_TO_F16 ? multiply_pairs(MMA_DTYPE, pair, lifts) : pair;
}

INLINE void load_weight_scales(block_operands &b, const tile_lifts &lifts) {
    EACH(strip, STRIPS)
        EACH(group, W_SCALE_IN_OPERAND ? BLOCK_GROUPS : 0)
            b.scales[strip][group] = scales_of_rows(b, strip, group, lifts.of_scales[strip]);
}

/* codes[chunk][row], for the two chunks of half a block. */
INLINE void load_codes(const block_operands &b, int strip, int half, chunk_codes codes[2][2]) {
    uint32_t cell = strip_block(b, strip) + b.lane.cell, words[4][2];
    if (BITS == 2) load_2_matrices(words[0], cell + half * CELL_STRIDE);
    else load_4_matrices(words[0], cell + (BITS == 3 ? 0 : half * BITS / 2 * CELL_STRIDE));
    if (BITS == 3 && half == 1) load_2_matrices(words[2], cell + 2 * CELL_STRIDE);
    if (BITS == 8) load_4_matrices(words[2], cell + (4 * half + 2) * CELL_STRIDE);

    EACH(chunk, 2)
        EACH(row, 2) {
            chunk_codes &c = codes[chunk][row];
            if (BITS == 2) c = {{words[0][row]}, 2 * chunk};
            else if (BITS == 8) c = {{words[2 * chunk][row], words[2 * chunk + 1][row]}};
            else if (BITS == 4 || half == 0) c = {{words[chunk][row]}};
            else if (chunk == 0) c = {{words[2][row]}};
            else c = {{gather_spare_bits(words[0][row], words[1][row], words[2][row])}};
            uint32_t zero_at = ZEROS_IN_BLOCK + thread_slot(b, group_of(2 * half + chunk), row);
            c.zero = HAS_ZEROS ? shared[strip_block(b, strip) + zero_at] : 1 << (BITS - 1);
            c.scales = b.scales[strip][group_of(2 * half + chunk)];
            c.row = row;
        }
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
            EACH(i, W_SCALE_IN_OPERAND && !W_SCALE_IN_DECODER ? CHUNK_REGISTERS : 0) {
                uint32_t scales = b.scales[strip][group_of(2 * half + chunk, i / 2)];
                values[i] = multiply_pairs(MMA_DTYPE, values[i], repeat_half(scales, row));
            }
            EACH(i, CHUNK_REGISTERS) {
                int in_row = chunk * CHUNK_REGISTERS + i;
                a[in_row / 2][in_row % 2 * 2 + row] = values[i];
            }
        }
}
