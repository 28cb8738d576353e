/* The vector layer for Arm NEON with the dot-product extension. */
#include <arm_neon.h>

#define LANES 4
#define PANEL_VECTORS 4
#define NARROW_DOT 0
#define SIGNED_DOT 1
#define SHUFFLES_BYTES 1
#define VECTOR_REGISTER "w"
#define TABLE_VECTORS 4
#include "cpu/kernels/lanes.h"

PORTABLE void load_cells(const uint8_t *from, words cell[4]) {
    uint32x4x4_t loaded = vld4q_u32((const uint32_t *)from);
    EACH(w, 4) cell[w] = (words)loaded.val[w];
}

PORTABLE words broadcast_cell(const uint8_t *from) { return load_words(from); }

PORTABLE words load_u8(const uint8_t *from) {
    uint8x8_t bytes = vget_low_u8((uint8x16_t)broadcast(from));
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}

PORTABLE words load_u16(const uint8_t *from) {
    return (words)vmovl_u16(vld1_u16((const uint16_t *)from));
}

PORTABLE floats load_f16(const uint8_t *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
}

PORTABLE void store_f16(uint8_t *to, floats values) {
    vst1_u16((uint16_t *)to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
}

PORTABLE cell_bytes shuffle_bytes(cell_bytes bytes, cell_bytes indices) {
    return (cell_bytes)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)indices);
}

PORTABLE floats multiply_add(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

PORTABLE floats lesser_lanes(floats a, floats b) {
    return (floats)vminnmq_f32((float32x4_t)a, (float32x4_t)b);
}

PORTABLE words dot(words sums, words weights, words x) {
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
}

PORTABLE words widen_sums(words sums, int factor) { return sums * factor; }

PORTABLE void load_table(const float entries[16], words table[TABLE_VECTORS]) {
    memcpy(table, entries, 16 * sizeof *entries);
}

PORTABLE void load_indices(const uint8_t *from, words cell[4]) { load_cells(from, cell); }

/* Code c becomes the byte indices 4c to 4c + 3 in the table's 64 bytes. */
PORTABLE void look_up(const words table[TABLE_VECTORS], words nibbles, int high, floats values[4]) {
    uint8x16x4_t bytes;
    EACH(i, 4) bytes.val[i] = (uint8x16_t)table[i];
    EACH(i, 4) {
        words index = (nibbles >> (8 * i + 4 * high) & 15) * 0x04040404 + 0x03020100;
        values[i] = (floats)vqtbl4q_u8(bytes, (uint8x16_t)index);
    }
}

PORTABLE words look_up_bytes(words table, words indices) {
    return (words)shuffle_bytes((cell_bytes)table, (cell_bytes)indices);
}

PORTABLE void gather_pairs(const float *pairs, words indices, int byte, floats values[2]) {
    words at = (indices >> 8 * byte & 255) * 2;
    float32x4_t first = vcombine_f32(vld1_f32(pairs + at[0]), vld1_f32(pairs + at[1]));
    float32x4_t second = vcombine_f32(vld1_f32(pairs + at[2]), vld1_f32(pairs + at[3]));
    values[0] = (floats)vuzp1q_f32(first, second);
    values[1] = (floats)vuzp2q_f32(first, second);
}

#define KERNEL_SET neon_kernels
#include "cpu/kernels/all.h"
