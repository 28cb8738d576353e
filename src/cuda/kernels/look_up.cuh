/* A table of up to 16 bytes in registers, and four codes that select among them at once. */
#pragma once
#include "cuda/kernels/decoder.cuh"

/* For the chunk's nibbles from 4 * half on. Three bits of a code pick among 8 bytes, and a fourth
 * between two such picks. */
INLINE uint32_t look_up_bytes(const uint32_t table[4], chunk_codes c, int half) {
    uint32_t low_bits =
        (c.words[0] >> c.bit & (BITS == 2 ? 0x33333333U : 0x77777777U)) >> 16 * half;
    uint32_t top_bits = and_or(c.words[0] >> 1, 0x44444444U, 0x32103210U) >> 16 * half;
    uint32_t lower = pick_bytes(table[0], table[1], low_bits);
    if (BITS < 4) return lower;
    return pick_bytes(lower, pick_bytes(table[2], table[3], low_bits), top_bits);
}
