/* The activation pass on one row, a span of columns at a time. */
#ifndef NMM_CPU_KERNELS_ROWS_H
#define NMM_CPU_KERNELS_ROWS_H

#include "cpu/kernel_set.h"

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

static void read_view(const view *v, int64_t row, int64_t first, int count, float *values) {
    if (v->col_stride == 1)
        WITH_FLOAT_DTYPE(v->dtype, read_floats, view_address(v, row, first), values, count);
    else
        for (int i = 0; i < count; i++) values[i] = view_float(v, row, first + i);
}

PORTABLE void gather_floats(int dtype, const view *v, int64_t row, const int32_t *cols,
                            float *restrict to, int count) {
    const uint8_t *from = view_address(v, row, 0);
    for (int i = 0; i < count; i++) to[i] = load_float(from, dtype, cols[i] * v->col_stride);
}

/* Reads `count` columns from `first` on, gathered and rotated. */
static void read_span(const rows_job *job, int64_t row, int64_t first, int count, float *values) {
    const view *from = &job->from;
    if (job->gather)
        WITH_FLOAT_DTYPE(from->dtype, gather_floats, from, row, job->gather + first, values, count);
    else read_view(from, row, first, count, values);
    if (job->hadamard) rotate(values, count, job->hadamard);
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

/* At most X_SCALE_COLS finished columns of a row. */
typedef struct row_part {
    int64_t row, first;
    int count;
    const float *values;
    const uint8_t *codes; /* if the job quantizes: one to a byte, with their scale */
    float scale;
} row_part;

typedef void (*part_sink)(const void *target, const row_part *part);

/* Gathers, rotates and quantizes a row, and hands its parts to `sink` in order. */
static void pass_row(const rows_job *job, int64_t row, bool scales_by_part, part_sink sink,
                     const void *target) {
    int64_t cols = job->from.cols;
    int span = (int)larger(SPAN_COLS, job->hadamard);
    float values[span];
    uint8_t codes[X_SCALE_COLS];

    bool one_scale = job->x_codes && !scales_by_part;
    uint32_t largest = 0;
    for (int64_t first = 0; one_scale && first < cols; first += span) {
        int count = (int)smaller(span, cols - first);
        read_span(job, row, first, count, values);
        largest = largest_magnitude(values, count, largest);
    }

    for (int64_t first = 0; first < cols; first += span) {
        int count = (int)smaller(span, cols - first);
        if (!one_scale || cols > span) read_span(job, row, first, count, values);
        for (int at = 0; at < count; at += X_SCALE_COLS) {
            row_part part = {row,         first + at, (int)smaller(X_SCALE_COLS, count - at),
                             values + at, codes,      1.0F};
            if (job->x_codes) {
                if (!one_scale) largest = largest_magnitude(part.values, part.count, 0);
                part.scale = activation_scale(largest, job->x_codes, job->fixed_scale);
                quantize_values(part.values, part.count, part.scale, job->x_codes, codes);
            }
            sink(target, &part);
        }
    }
}

static void write_values(const void *target, const row_part *part) {
    const rows_job *job = target;
    const view *to = &job->to;
    if (!job->scatter && to->col_stride == 1) {
        uint8_t *first = view_address(to, part->row, part->first);
        WITH_FLOAT_DTYPE(to->dtype, write_floats, first, part->values, part->count);
        return;
    }
    for (int i = 0; i < part->count; i++) {
        int64_t col = job->scatter ? job->scatter[part->first + i] : part->first + i;
        store_float(to->data, to->dtype, view_index(to, part->row, col), part->values[i]);
    }
}

static void write_codes(const void *target, const row_part *part) {
    const rows_job *job = target;
    int64_t scale_col = job->scales.cols > 1 ? part->first / X_SCALE_COLS : 0;
    *(float *)view_address(&job->scales, part->row, scale_col) = part->scale;

    uint8_t *restrict to = view_address(&job->to, part->row, part->first);
    const uint8_t *codes = part->codes;
    int64_t count = part->count;
    if (job->to.dtype != DTYPE_I4) {
        memcpy(to, codes, (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count / 2; i++)
        to[i] = (uint8_t)((codes[2 * i] & 15) | codes[2 * i + 1] << 4);
    if (count % 2) to[count / 2] = codes[count - 1] & 15;
}

static void run_row(const rows_job *job, int64_t row) {
    pass_row(job, row, job->scales.cols > 1, job->x_codes ? write_codes : write_values, job);
}

#endif
