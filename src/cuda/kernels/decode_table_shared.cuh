/* Decoder: a byte, which is two codes, picks both values from a table in shared memory. Each lane
 * has its own copy, in its own bank. It is the fastest while M is small, and serves pair tables. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT 0
#define LIFTED_SCALE_EXPONENT (13 - LIFTED_TABLE_EXPONENT)
#define CODE_MASK ((1 << BITS) - 1)
#define BYTE_MASK (CODE_MASK * 0x11)

REQUIRE(TABLE_AT + (BYTE_MASK + 1) * SWIZZLE_BYTES <= JOIN_AT);

struct decoder {
    uint32_t lane_offset;
};

INLINE decoder make_decoder(const float *table, float lift) {
    for (int byte = threadIdx.x; byte <= BYTE_MASK; byte += CONSUMER_THREADS) {
        int even = byte & CODE_MASK, odd = byte >> 4 & CODE_MASK, pair = 2 * (even << BITS | odd);
        if (VALUES == VALUES_PAIRS) even = pair, odd = pair + 1;
        uint32_t both = round_pair(DECODED_DTYPE, table[even] * lift, table[odd] * lift);
        EACH(piece, 8) {
            *(uint4 *)(shared + TABLE_AT + swizzled_offset(byte, piece)) = {both, both, both, both};
        }
    }
    sync_consumers();
    return {(uint32_t)lane_id() * 4};
}

INLINE void decode_chunk(const decoder &d, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    uint32_t bytes = c.words[0] >> c.bit & BYTE_MASK * 0x01010101U;
    EACH(i, 4) {
        uint32_t offset = dot_bytes(bytes, SWIZZLE_BYTES << 8 * i, d.lane_offset);
        values[i] = *(const uint32_t *)(shared + TABLE_AT + offset);
    }
}
