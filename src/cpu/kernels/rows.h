/* The activation pass on one row, a span of columns at a time. */
#ifndef NMM_CPU_KERNELS_ROWS_H
#define NMM_CPU_KERNELS_ROWS_H

#include "cpu/cpu.h"

#define SPAN_COLS 4096

/* Calls function(dtype, ...) with a constant dtype, so that its loops vectorize. */
#define WITH_FLOAT_DTYPE(dtype, function, ...)                                                     \
    ((dtype) == DTYPE_F32   ? function(DTYPE_F32, __VA_ARGS__)                                     \
     : (dtype) == DTYPE_F16 ? function(DTYPE_F16, __VA_ARGS__)                                     \
                            : function(DTYPE_BF16, __VA_ARGS__))

PORTABLE void read_floats(int dtype, const void *from, float *restrict to, int count) {
    for (int i = 0; i < count; i++) to[i] = load_float(from, dtype, i);
}

PORTABLE void write_floats(int dtype, void *to, const float *restrict from, int count) {
    for (int i = 0; i < count; i++) store_float(to, dtype, i, from[i]);
}

PORTABLE void butterflies(float *values, int count, int distance) {
    for (float *low = values; low < values + count; low += 2 * (int64_t)distance) {
        for (int i = 0; i < distance; i++) {
            float a = low[i], b = low[i + distance];
            low[i] = a + b;
            low[i + distance] = a - b;
        }
    }
}

static void rotate(float *values, int count, int size) {
    EACH(level, 4) {
        if (1 << level < size) butterflies(values, count, 1 << level);
    }
    for (int distance = 16; distance < size; distance *= 2) butterflies(values, count, distance);
    float factor = hadamard_factor(size);
    for (int i = 0; i < count; i++) values[i] *= factor;
}

/* Reads `count` columns from `first` on, gathered and rotated. */
static void read_span(const rows_job *job, int64_t row, int64_t first, int count, float *values) {
    const view *from = &job->from;
    if (job->gather || from->col_stride != 1) {
        for (int i = 0; i < count; i++)
            values[i] = view_float(from, row, job->gather ? job->gather[first + i] : first + i);
    } else {
        WITH_FLOAT_DTYPE(from->dtype, read_floats, view_address(from, row, first), values, count);
    }
    if (job->hadamard) rotate(values, count, job->hadamard);
}

static void write_span(const rows_job *job, int64_t row, int64_t first, int count,
                       const float *values) {
    const view *to = &job->to;
    if (!job->scatter && to->col_stride == 1) {
        WITH_FLOAT_DTYPE(to->dtype, write_floats, view_address(to, row, first), values, count);
        return;
    }
    for (int i = 0; i < count; i++) {
        int64_t col = job->scatter ? job->scatter[first + i] : first + i;
        store_float(to->data, to->dtype, view_index(to, row, col), values[i]);
    }
}

static uint32_t largest_magnitude(const float *values, int count, uint32_t largest) {
    for (int i = 0; i < count; i++) {
        uint32_t magnitude = magnitude_bits(values[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

static void quantize_values(const float *restrict values, int count, float scale, int x_codes,
                            uint8_t *restrict codes) {
    if (!(scale > 0)) memset(codes, 0, (size_t)count);
    else if (x_codes == DTYPE_E4M3)
        for (int i = 0; i < count; i++) codes[i] = activation_code(values[i], scale, DTYPE_E4M3);
    else if (x_codes == DTYPE_I8)
        for (int i = 0; i < count; i++) codes[i] = activation_code(values[i], scale, DTYPE_I8);
    else
        for (int i = 0; i < count; i++) codes[i] = activation_code(values[i], scale, DTYPE_I4);
}

/* Quantizes at most X_SCALE_COLS columns. */
static void write_codes(const rows_job *job, int64_t row, int64_t first, int count,
                        const float *values, float scale) {
    uint8_t *to = view_address(&job->to, row, first);
    if (job->to.dtype != DTYPE_I4) {
        quantize_values(values, count, scale, job->x_codes, to);
        return;
    }
    uint8_t codes[X_SCALE_COLS + 1];
    quantize_values(values, count, scale, job->x_codes, codes);
    codes[count] = 0;
    for (int i = 0; i < count; i += 2) to[i / 2] = (uint8_t)((codes[i] & 15) | codes[i + 1] << 4);
}

static void run_row(const rows_job *job, int64_t row) {
    int64_t cols = job->from.cols;
    int span = (int)larger(SPAN_COLS, job->hadamard);
    float values[span];

    bool one_scale = job->x_codes && job->scales.cols == 1;
    uint32_t largest = 0;
    for (int64_t first = 0; one_scale && first < cols; first += span) {
        int count = (int)smaller(span, cols - first);
        read_span(job, row, first, count, values);
        largest = largest_magnitude(values, count, largest);
    }

    for (int64_t first = 0; first < cols; first += span) {
        int count = (int)smaller(span, cols - first);
        if (!one_scale || cols > span) read_span(job, row, first, count, values);
        if (!job->x_codes) write_span(job, row, first, count, values);
        for (int at = 0; job->x_codes && at < count; at += X_SCALE_COLS) {
            int part = (int)smaller(X_SCALE_COLS, count - at);
            if (!one_scale) largest = largest_magnitude(values + at, part, 0);
            float scale = activation_scale(largest, job->x_codes, job->fixed_scale);
            int64_t scale_col = one_scale ? 0 : (first + at) / X_SCALE_COLS;
            *(float *)view_address(&job->scales, row, scale_col) = scale;
            write_codes(job, row, first + at, part, values + at, scale);
        }
    }
}

#endif
