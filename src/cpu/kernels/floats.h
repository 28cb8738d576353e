/* Runs of floating-point elements, between a view and an fp32 buffer. */
#ifndef NMM_CPU_KERNELS_FLOATS_H
#define NMM_CPU_KERNELS_FLOATS_H

#include "cpu/kernels/lanes.h"
#include "portable/view.h"

/* A routine that exists once, however many callers it has. */
#define ROUTINE static __attribute__((noinline, unused))

/* A loop for the compiler to vectorize. Unrolled first, it would often stay scalar. */
#define ACROSS(i, count)                                                                           \
    KEEP_ROLLED for (int i = 0; i < (count); i++) // NOLINT(bugprone-macro-parentheses)

/* LANES elements of `dtype`, from element `first` on. */
PORTABLE floats load_floats(const uint8_t *data, int dtype, int64_t first) {
    if (dtype == DTYPE_F16) return load_f16(data + 2 * first);
    if (dtype == DTYPE_BF16) return (floats)(load_u16(data + 2 * first) << 16);
    return (floats)load_words(data + 4 * first);
}

ROUTINE void read_floats(const view *v, int64_t row, int64_t col, int count, float *restrict to) {
    const view from = *v;
    const uint8_t *data = view_address(&from, row, col);
    int64_t i = 0;
    for (; from.col_stride == 1 && i + LANES <= count; i += LANES)
        store_words(to + i, (words)load_floats(data, from.dtype, i));
    for (; i < count; i++) to[i] = load_float(data, from.dtype, i * from.col_stride);
}

ROUTINE void write_floats(const view *v, int64_t row, int64_t col, int count,
                          const float *restrict from) {
    const view to = *v;
    uint8_t *data = view_address(&to, row, col);
    int64_t i = 0;
    for (; to.col_stride == 1 && i + LANES <= count; i += LANES) {
        words bits = load_words(from + i);
        if (to.dtype == DTYPE_F32) {
            store_words(data + 4 * i, bits);
        } else if (to.dtype == DTYPE_F16) {
            words is_nan = (words)((integers)(bits & 0x7FFFFFFFU) > (int32_t)F32_INFINITY_BITS);
            store_f16(data + 2 * i, (floats)select_lanes(is_nan, is_nan >> 1, bits));
        } else {
            ACROSS(lane, LANES) ((uint16_t *)data)[i + lane] = float_to_bf16(from[i + lane]);
        }
    }
    for (; i < count; i++) store_float(data, to.dtype, i * to.col_stride, from[i]);
}

/* Reads at most BLOCK_COLS columns, ending at `end`, and puts zeros after them. */
PORTABLE void read_padded(const view *v, int64_t row, int64_t col, int64_t end,
                          float to[BLOCK_COLS]) {
    int count = (int)smaller(BLOCK_COLS, end - col);
    if (count < BLOCK_COLS) memset(to, 0, BLOCK_COLS * sizeof *to);
    read_floats(v, row, col, count, to);
}

/* The largest magnitude_bits() among `largest` and a whole number of BLOCK_COLS values. */
ROUTINE uint32_t largest_magnitude(const float *values, int count, uint32_t largest) {
    int32_t most = (int32_t)largest; /* a signed maximum is the cheaper one on some CPUs */
    ACROSS(i, count & -BLOCK_COLS) {
        int32_t magnitude = (int32_t)magnitude_bits(values[i]);
        most = magnitude > most ? magnitude : most;
    }
    return (uint32_t)most;
}

#endif
