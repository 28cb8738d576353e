/* Decoder: under quantize_x, from codes straight to int8. Shared memory holds the values of all
 * codes times each of SCALED_TABLES scales, and a group's lifted scale picks the nearest. That
 * takes 11 instructions for 8 weights, where the way through fp16 takes 15. */
#pragma once
#include "cuda/kernels/look_up.cuh"

#define VALUE_SHIFT (VALUES == VALUES_UNIFORM ? 1 - BITS : 0)
#define W_SCALE_IN_DECODER 1
#define DECODES_TO_INT8 1

#define CODES (1 << BITS)
#define STEP_BITS 2             /* the scales go from -128 to 128 in quarters */
#define FLOAT_SHIFTER 0x1.8p23F /* a sum with it has its int8 in the low byte */

REQUIRE(FOLDS &&MMA_IS_INTEGER &&BITS <= 4 && !HAS_ZEROS && !HAS_OFFSETS);
REQUIRE(BLOCK_GROUPS <= BLOCK_CHUNKS && TABLE_AT + SCALED_TABLES * 16 <= JOIN_AT);
REQUIRE(SCALED_TABLES == 1 << MANTISSA_BITS && SCALED_TABLES == 256 << STEP_BITS);

struct decoder {};

INLINE decoder make_decoder(const float *table, float lift) {
    float values[16] = {};
    EACH(stored, CODES) {
        int code = ORDER == ORDER_BYTES ? stored ^ CODES / 2 : stored;
        values[stored] = VALUES == VALUES_TABLE ? table[code] * lift : 2.0F * code / CODES - 1;
    }
    KEEP_ROLLED
    for (int index = threadIdx.x; index < SCALED_TABLES; index += CONSUMER_THREADS) {
        float scale = (index - SCALED_TABLES / 2) * (1.0F / (1 << STEP_BITS));
        uint32_t pairs[8], words[4];
        EACH(i, 8) {
            pairs[i] = pick_bytes(float_bits(fmaf(values[2 * i], scale, FLOAT_SHIFTER)),
                                  float_bits(fmaf(values[2 * i + 1], scale, FLOAT_SHIFTER)), 0x40);
        }
        EACH(i, 4) words[i] = pick_bytes(pairs[2 * i], pairs[2 * i + 1], 0x5410);
        *(uint4 *)(shared + TABLE_AT + 16 * index) = {words[0], words[1], words[2], words[3]};
    }
    sync_consumers();
    return {};
}

INLINE void decode_chunk(const decoder &, chunk_codes c, uint32_t values[CHUNK_REGISTERS]) {
    /* Past N a stage holds any bits, so only the mantissa may count. */
    uint32_t indices =
        fma_pairs(DTYPE_F16, c.scales[0], power_of_two_pair(STEP_BITS), HALF_SHIFTER);
    uint32_t offset = (c.row ? indices >> 12 : indices << 4) & (SCALED_TABLES - 1) << 4;
    uint4 own = *(const uint4 *)(shared + TABLE_AT + offset);
    uint32_t table[4] = {own.x, own.y, own.z, own.w}, words[2];
    EACH(half, 2) words[half] = look_up_bytes(table, c, half);
    /* The other orders leave it to X: see code_form() in cuda/product.c. */
    EACH(i, 2)
        values[i] =
            ORDER == ORDER_BYTES ? pick_bytes(words[0], words[1], 0x6420 + 0x1111 * i) : words[i];
}
