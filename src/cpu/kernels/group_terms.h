/* A block's scales, zero points and offsets, as vectors. */
#ifndef NMM_CPU_KERNELS_GROUP_TERMS_H
#define NMM_CPU_KERNELS_GROUP_TERMS_H

#include "cpu/kernels/coding.h"

/* By group, then by vector of rows. */
typedef floats block_terms[2 * BLOCK_CHUNKS][BLOCK_VECTORS];

/* Read as if normal, a subnormal code gives f where its value is 2f - 2^-6. That is less than f
 * for just those codes. No fp32 subnormal arises. */
PORTABLE floats e4m3_value(words word, int i) {
    words top = word << (24 - 8 * i);
    floats as_normal = (floats)(((top >> 4) & 0x07F00000U) + (120U << 23));
    floats as_subnormal = multiply_add(as_normal, splat(2.0F), splat(-0x1p-6F));
    return (floats)((words)lesser_lanes(as_normal, as_subnormal) | (top & 0x80000000U));
}

PORTABLE floats byte_value(int dtype, words word, int i) {
    if (dtype == DTYPE_E4M3) return e4m3_value(word, i);
    if (dtype == DTYPE_I8) return to_floats((words)((integers)(word << (24 - 8 * i)) >> 24));
    words exponent = (word >> 8 * i & 255) << 23;
    return (floats)(exponent | ((words)(exponent == 0) & 1U << 22));
}

PORTABLE void read_terms_as(int dtype, const uint8_t *stored, const uint8_t *super_scales,
                            int groups, int first, int end, block_terms to) {
    int at_once = dtype_bits(dtype) == 8 ? 4 : 1;
    for (int group = 0; group < groups; group += at_once) {
        KEEP_ROLLED for (int64_t panel = first; panel < end; panel += PANEL_VECTORS) {
            EACH(j, PANEL_VECTORS) {
                int64_t v = panel + j;
                if (at_once == 1) {
                    to[group][v] = load_floats(stored, dtype, group * BLOCK_ROWS + v * LANES);
                    continue;
                }
                words four = load_words(stored + group * BLOCK_ROWS + v * VECTOR_BYTES);
                floats factor = splat(1.0F);
                if (dtype == DTYPE_I8) factor = load_floats(super_scales, DTYPE_F16, v * LANES);
                EACH(i, 4) to[group + i][v] = byte_value(dtype, four, i) * factor;
            }
        }
    }
}

enum { SCALES, OFFSETS };

/* One of those two, for whole panels of vectors. */
ROUTINE void read_terms(const layout *l, const uint8_t *block, int kind, int first, int end,
                        block_terms to) {
    const uint8_t *stored = block + (kind == OFFSETS ? l->zeros_in_block : l->scales_in_block);
    const uint8_t *super_scales = block + l->super_scales_in_block + kind * 2 * BLOCK_ROWS;
    int groups = l->block_groups, dtype = l->scale_dtype;
    static const int dtypes[] = {DTYPE_F16, DTYPE_BF16, DTYPE_I8,
                                 DTYPE_F32, DTYPE_E8M0, DTYPE_E4M3};
    EACH(i, (int)(sizeof dtypes / sizeof *dtypes)) {
        if (dtype != dtypes[i]) continue;
        read_terms_as(dtypes[i], stored, super_scales, groups, first, end, to);
        return;
    }
}

/* Floats, as [groups][BLOCK_ROWS]. */
typedef struct block_scales {
    const uint8_t *data;
    int dtype;
} block_scales;

/* Those that a block does not hold in that form are put in `room`, for vectors `first` to `end`.
 * Where scales go by row, they are ones. */
PORTABLE block_scales find_scales(coding c, const layout *l, const uint8_t *block, int first,
                                  int end, block_terms room) {
    const uint8_t *stored = block + l->scales_in_block;
    if (c.halves || has_byte_scales(l)) {
        read_terms(l, block, SCALES, first, end, room);
    } else if (!l->group || l->scale_rows > 1) {
        floats all = splat(l->group ? load_float(stored, l->scale_dtype, 0) : 1.0F);
        for (int v = first; v < end; v++) room[0][v] = all;
    } else {
        return (block_scales){stored, l->scale_dtype};
    }
    return (block_scales){(const uint8_t *)room, DTYPE_F32};
}

PORTABLE floats load_scales(coding c, block_scales s, int64_t group, int half, int first_row) {
    return load_floats(s.data, s.dtype,
                       (c.halves ? 2 * group + half : group) * BLOCK_ROWS + first_row);
}

/* What decode_part() needs of the zero points of a vector of rows: floats, or for integers what to
 * add to each byte so that it exceeds its weight by integer_excess(). */
PORTABLE words load_zeros(coding c, const layout *l, words implied, const uint8_t *block,
                          int64_t group, int first_row) {
    if (c.values != VALUES_UNIFORM || (c.integer && !c.zeros)) return (words){0};
    if (!c.zeros && !l->has_zeros) return implied;
    words zeros = load_u8(block + l->zeros_in_block + group * BLOCK_ROWS + first_row);
    if (!c.integer) return (words)to_floats(zeros);
    return (((1U << l->bits) - 1) - zeros) * 0x01010101U;
}

#endif
