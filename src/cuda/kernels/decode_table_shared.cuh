/* Decoder: a byte, which is two codes, picks both values from a table in shared memory. Each lane
 * has its own copy, in its own bank. It is the fastest while M is small, and serves pair tables. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT 0
#define CODE_MASK ((1 << BITS) - 1)
#define BYTE_MASK (CODE_MASK * 0x11)

struct decoder {
    uint32_t lane_offset;
};

INLINE decoder make_decoder(const product_arguments &p) {
    for (int byte = threadIdx.x; byte <= BYTE_MASK; byte += CONSUMER_THREADS) {
        int even = byte & CODE_MASK, odd = byte >> 4 & CODE_MASK, pair = 2 * (even << BITS | odd);
        uint32_t both = VALUES == VALUES_PAIRS
                            ? round_pair(MMA_DTYPE, p.table[pair], p.table[pair + 1])
                            : round_pair(MMA_DTYPE, p.table[even], p.table[odd]);
        EACH(piece, 8) {
            *(uint4 *)(shared + TABLE_AT + sheet_offset(byte, piece)) = {both, both, both, both};
        }
    }
    sync_threads(CONSUMER_THREADS);
    return {(uint32_t)lane_id() * 4};
}

INLINE void decode_chunk(const decoder &d, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(i, 4) {
        int bit = 8 * i + c.bit;
        uint32_t times_128 = bit < 7 ? c.words[0] << (7 - bit) : c.words[0] >> (bit - 7);
        uint32_t offset = and_or(times_128, BYTE_MASK << 7, d.lane_offset);
        values[i] = *(const uint32_t *)(shared + TABLE_AT + offset);
    }
}
