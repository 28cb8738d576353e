/* Decoder: codes that the MMA takes as they are, or after a mask. */
#pragma once
#include "cuda/kernels/decoder.cuh"

/* A nibble that is left in the top of its byte keeps its sign for free. */
#define WIDENS_NIBBLES (BITS == 4 && MMA_DTYPE == DTYPE_I8)
#define VALUE_SHIFT (WIDENS_NIBBLES ? 4 : 0)

struct decoder {};
INLINE decoder make_decoder(const float *, float) { return {}; }

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    EACH(i, CHUNK_REGISTERS) {
        values[i] = WIDENS_NIBBLES ? c.words[0] << (4 - 4 * i) & 0xF0F0F0F0U : c.words[i];
    }
}
