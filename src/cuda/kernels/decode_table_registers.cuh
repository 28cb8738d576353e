/* Decoder: the table's low and high bytes lie in registers, and nibbles select among them. It
 * costs more instructions than a table in shared memory, but leaves that memory to large tiles. */
#pragma once
#include "cuda/kernels/look_up.cuh"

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

INLINE void decode_chunk(const decoder &d, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(half, 2) {
        uint32_t low = look_up_bytes(d.planes[0], c, half),
                 high = look_up_bytes(d.planes[1], c, half);
        values[2 * half] = pick_bytes(low, high, 0x5140);
        values[2 * half + 1] = pick_bytes(low, high, 0x7362);
    }
}
