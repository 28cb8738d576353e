/* Decoder: the table's low and high bytes lie in registers, and nibbles select among them. It
 * costs more instructions than a table in shared memory, but leaves that memory to large tiles. */
#pragma once
#include "cuda/kernels/decoder.cuh"

#define VALUE_SHIFT 0
#define LIFTED_SCALE_EXPONENT (13 - LIFTED_TABLE_EXPONENT)
#define PLANE_WORDS ((1 << BITS) / 4)

struct decoder {
    uint32_t planes[2][4];
};

INLINE decoder make_decoder(const float *table, float lift) {
    decoder d = {};
    EACH(i, PLANE_WORDS) {
        float4 four = ((const float4 *)table)[i];
        uint32_t first = round_pair(DECODED_DTYPE, four.x * lift, four.y * lift);
        uint32_t second = round_pair(DECODED_DTYPE, four.z * lift, four.w * lift);
        d.planes[0][i] = pick_bytes(first, second, 0x6420);
        d.planes[1][i] = pick_bytes(first, second, 0x7531);
    }
    return d;
}

/* Three bits of a code pick among 8 bytes, and a fourth between two such picks. */
INLINE uint32_t look_up_bytes(const uint32_t plane[4], uint32_t low_bits, uint32_t top_bits) {
    uint32_t lower = pick_bytes(plane[0], plane[1], low_bits);
    if (BITS < 4) return lower;
    return pick_bytes(lower, pick_bytes(plane[2], plane[3], low_bits), top_bits);
}

INLINE void decode_chunk(const decoder &d, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    uint32_t low_bits = c.words[0] >> c.bit & (BITS == 2 ? 0x33333333U : 0x77777777U);
    uint32_t top_bits = and_or(c.words[0] >> 1, 0x44444444U, 0x32103210U);
    EACH(half, 2) {
        uint32_t low = look_up_bytes(d.planes[0], low_bits >> 16 * half, top_bits >> 16 * half);
        uint32_t high = look_up_bytes(d.planes[1], low_bits >> 16 * half, top_bits >> 16 * half);
        values[2 * half] = pick_bytes(low, high, 0x5140);
        values[2 * half + 1] = pick_bytes(low, high, 0x7362);
    }
}
