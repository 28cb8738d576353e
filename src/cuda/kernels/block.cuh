/* A packed block in shared memory, and a thread's scales from it. */
#pragma once
#include "cuda/kernels/lifts.cuh"

/* Where a thread reads the MMA's A: from a strip's block of W on or, if UNSWAPPED, in X. */
typedef struct lane_places {
    uint32_t cell; /* that it names to ldmatrix */
    uint32_t row;  /* the first of its two */
} lane_places;

/* If UNSWAPPED: the first of the warp's rows of X in the tile. */
INLINE int warp_first_m() { return threadIdx.x / 32 * 16; }

INLINE lane_places places_of(warp_coord warp) {
    int lane = lane_id(), row = lane / 8 % 2;
    if (UNSWAPPED) {
        return {kept(swizzled_offset(warp_first_m() + lane % 16, lane / 16)),
                kept(warp_first_m() + lane / 4)};
    }
    uint32_t block = blocks_to_row(0, row) * STAGE_BLOCKS * BLOCK_BYTES;
    uint32_t cell = (warp.first_row + lane % 8 + rows_to_row(row)) * CELL_BYTES;
    return {kept(block + cell + lane / 16 * CELL_STRIDE), kept(warp.first_row + lane / 4)};
}

/* One block of K, as a consumer warp finds it in a stage. */
typedef struct block_operands {
    uint32_t x;       /* the warpgroup's first swizzle tile */
    int first_step;   /* of the block, from there; a constant */
    uint32_t weights; /* the block of the warp's first row */
    lane_places lane;
    uint32_t x_scales;
    int rows;   /* of X to multiply; a constant */
    int strips; /* of the warp that lie in the tile, if fewer than STRIPS */
    uint32_t scales[STRIPS][2 * BLOCK_CHUNKS]; /* of each group, as chunk_codes takes them */
    uint32_t centres[STRIPS][BLOCK_CHUNKS]; /* with offsets: the middle code's weight, likewise */
} block_operands;

/* The block that holds the thread's row `row` of a strip. */
INLINE uint32_t strip_block(const block_operands &b, int strip, int row = 0) {
    return b.weights + blocks_to_row(strip, row) * STAGE_BLOCKS * BLOCK_BYTES;
}

INLINE int group_of(int chunk, int half_chunk = 0) {
    return (2 * chunk + half_chunk) * BLOCK_GROUPS / (2 * BLOCK_CHUNKS);
}

/* Where the block keeps the scale and the zero of a group of the thread's row `row`, 0 or 1. */
INLINE int thread_slot(const block_operands &b, int group, int row) {
    return W_SCALE_ROWS > 1 ? 0
                            : slot_in_block(W_SCALE_DTYPE, group, b.lane.row + rows_to_row(row));
}

INLINE const uint8_t *block_scales(const block_operands &b, int strip, int row) {
    return shared + strip_block(b, strip, row) + SCALES_IN_BLOCK;
}

INLINE float super_scale(const block_operands &b, int strip, int index, int row) {
    return load_float(shared + strip_block(b, strip, row) + SUPERS_IN_BLOCK, DTYPE_F16,
                      slot_in_block(DTYPE_F16, index, b.lane.row + rows_to_row(row)));
}

/* A group's scale or, with `index` 1, its offset. */
INLINE float block_scale(const block_operands &b, int strip, int group, int row, int index = 0) {
    const uint8_t *from = block_scales(b, strip, row) + index * (ZEROS_IN_BLOCK - SCALES_IN_BLOCK);
    float stored = load_scale(from, W_SCALE_DTYPE, thread_slot(b, group, row));
    return SUPER_SCALES ? stored * super_scale(b, strip, index, row) : stored;
}

/* Of both rows: e8m0 as bf16, or e4m3 as table_factor() expects. Four groups share two loads. */
INLINE uint32_t byte_scales_of_rows(const block_operands &b, int strip, int group) {
    uint32_t fours[2];
    EACH(row, 2)
        fours[row] =
            *(const uint32_t *)(block_scales(b, strip, row) + thread_slot(b, group & -4, row));
    uint32_t twos = pick_bytes(fours[0], fours[1], group & 2 ? 0x7632 : 0x5410);
    int place = SCALES_ARE_E4M3 ? MANTISSA_BITS - 3 : 7;
    uint32_t pair =
        (group % 2 ? twos >> (8 - place) : twos << place) & in_both_halves(0xFF << place);
    return SCALES_ARE_E4M3 ? pair : larger_bf16_pairs(pair, in_both_halves(1 << 6)); /* 2^-127 */
}

INLINE uint32_t narrow_scales(const float scales[2], uint32_t lifts) {
    float lifted[2];
    EACH(row, 2) lifted[row] = scales[row] * (SCALES_TO_F16 ? bf16_to_float(lifts >> 16 * row) : 1);
    return round_pair(DECODED_DTYPE, lifted[0], lifted[1]);
}

INLINE uint32_t scales_of_rows(const block_operands &b, int strip, int group, uint32_t lifts) {
    uint32_t pair;
    if (W_SCALE_DTYPE == DECODED_DTYPE && !COMPUTES_SCALES) {
        uint32_t scales[2];
        EACH(row, 2)
            scales[row] =
                ((const uint16_t *)block_scales(b, strip, row))[thread_slot(b, group, row)];
        pair = pick_bytes(scales[0], scales[1], 0x5410);
    } else if (W_SCALE_DTYPE == DTYPE_E8M0 || SHIFTS_SCALES) {
        pair = byte_scales_of_rows(b, strip, group);
        if (!SCALES_TO_F16) return pair;
        pair = multiply_pairs(DTYPE_BF16, pair, lifts);
        return round_pair(DECODED_DTYPE, bits_float(pair << 16), bits_float(pair & 0xFFFF0000U));
    } else {
        float scales[2];
        EACH(row, 2) scales[row] = BLOCK_GROUPS ? block_scale(b, strip, group, row) : 1;
        pair = narrow_scales(scales, lifts);
    }
    return LIFTS_SCALES && !SCALES_TO_F16 ? multiply_pairs(DECODED_DTYPE, pair, lifts) : pair;
}

/* Codes are measured from the middle one, so that less cancels after the rounding to 16 bits. */
INLINE uint32_t centres_of_rows(const block_operands &b, int strip, int group, uint32_t lifts) {
    float centres[2];
    EACH(row, 2) {
        centres[row] = fmaf(block_scale(b, strip, group, row), 1 << (BITS - 1),
                            -block_scale(b, strip, group, row, 1)) *
                       power_of_two(VALUE_SHIFT);
    }
    return narrow_scales(centres, lifts);
}

INLINE void load_weight_scales(block_operands &b, const tile_lifts &lifts) {
    EACH(strip, STRIPS)
        EACH(group, W_SCALE_IN_OPERAND ? BLOCK_GROUPS : FOLDS) {
            b.scales[strip][group] = scales_of_rows(b, strip, group, lifts.of_scales[strip]);
            if (HAS_OFFSETS)
                b.centres[strip][group] = centres_of_rows(b, strip, group, lifts.of_scales[strip]);
        }
}
