/* The activation pass on one row, a span of columns at a time. */
#ifndef NMM_CPU_KERNELS_ROWS_H
#define NMM_CPU_KERNELS_ROWS_H

#include "cpu/kernel_set.h"
#include "cpu/kernels/floats.h"

#define SPAN_COLS 4096

PORTABLE void butterflies(float *values, int count, int64_t distance) {
    for (float *low = values; low < values + count; low += 2 * distance) {
        for (int64_t i = 0; i < distance; i += LANES) {
            floats a = (floats)load_words(low + i), b = (floats)load_words(low + i + distance);
            store_words(low + i, (words)(a + b));
            store_words(low + i + distance, (words)(a - b));
        }
    }
}

/* The same, at a constant distance inside a vector. */
PORTABLE floats butterflies_within(floats values, int distance) {
    floats partners = {0};
    words signs = {0};
    EACH(lane, LANES) {
        partners[lane] = values[lane ^ distance];
        signs[lane] = lane & distance ? 0x80000000U : 0;
    }
    return partners + (floats)((words)values ^ signs);
}

/* `count` is a multiple of `size` and of LANES. */
static void rotate(float *values, int count, int size) {
    for (int i = 0; i < count; i += LANES) {
        floats vector = (floats)load_words(values + i);
        EACH(level, __builtin_ctz(LANES)) {
            if (1 << level < size) vector = butterflies_within(vector, 1 << level);
        }
        store_words(values + i, (words)vector);
    }
    for (int distance = LANES; distance < size; distance *= 2) butterflies(values, count, distance);
    float factor = hadamard_factor(size);
    for (int i = 0; i < count; i += LANES)
        store_words(values + i, (words)((floats)load_words(values + i) * factor));
}

ROUTINE void scale_columns(float *restrict values, const float *restrict factors, int count) {
    for (int i = 0; i < count; i++) values[i] *= factors[i];
}

/* Reads the span from `first` on, in the job's basis, with zeros up to a whole part. Returns the
 * count with those zeros. */
ROUTINE int read_span(const rows_job *job, int64_t row, int64_t first, int span,
                      float *restrict values) {
    const view from = job->from;
    int count = (int)smaller(span, from.cols - first), padded = (int)round_up(count, X_SCALE_COLS);
    if (job->gather) {
        const uint8_t *data = view_address(&from, row, 0);
        for (int i = 0; i < count; i++)
            values[i] = load_float(data, from.dtype, job->gather[first + i] * from.col_stride);
    } else {
        read_floats(&from, row, first, count, values);
    }
    memset(values + count, 0, (padded - count) * sizeof *values);
    if (job->first_factors) scale_columns(values, job->first_factors + first, count);
    if (job->hadamard) rotate(values, padded, job->hadamard);
    if (job->last_factors) scale_columns(values, job->last_factors + first, count);
    return padded;
}

/* As ratio_code(). With constant bounds, compilers turn the clamp into many selections. */
ROUTINE void quantize_part(const float *restrict values, float scale, int x_codes,
                           uint8_t *restrict codes) {
    if (!(scale > 0)) {
        memset(codes, 0, X_SCALE_COLS);
    } else if (x_codes == DTYPE_E4M3) {
        ACROSS(i, X_SCALE_COLS) codes[i] = float_to_e4m3(values[i] / scale);
    } else {
        float limit = (float)(1 << (dtype_bits(x_codes) - 1));
        __asm__("" : "+m"(limit));
        ACROSS(i, X_SCALE_COLS)
            codes[i] = (uint8_t)round_clamped(values[i] / scale, -limit, limit - 1);
    }
}

/* X_SCALE_COLS finished columns of a row, of which those past `count` are zeros. */
typedef struct row_part {
    int64_t row, first;
    int count;
    const float *values;
    const uint8_t *codes; /* if the job quantizes: one to a byte, with their scale */
    float scale;
} row_part;

typedef void (*part_sink)(const void *target, const row_part *part);

/* Gathers, rotates and quantizes a row, and hands its parts to `sink` in order. */
ROUTINE void pass_row(const rows_job *job, int64_t row, bool scales_by_part, part_sink sink,
                      const void *target) {
    int64_t cols = job->from.cols;
    int span = (int)larger(SPAN_COLS, job->hadamard);
    float values[span];
    uint8_t codes[X_SCALE_COLS];

    bool one_scale = job->x_codes && !scales_by_part;
    uint32_t largest = 0;
    for (int64_t first = 0; one_scale && first < cols; first += span)
        largest = largest_magnitude(values, read_span(job, row, first, span, values), largest);

    for (int64_t first = 0; first < cols; first += X_SCALE_COLS) {
        int at = (int)(first & (span - 1));
        if (!at && (!one_scale || cols > span)) read_span(job, row, first, span, values);
        row_part part = {row,         first, (int)smaller(X_SCALE_COLS, cols - first),
                         values + at, codes, 1.0F};
        if (job->x_codes) {
            if (!one_scale) largest = largest_magnitude(part.values, X_SCALE_COLS, 0);
            part.scale = activation_scale(largest, job->x_codes, job->fixed_scale);
            quantize_part(part.values, part.scale, job->x_codes, codes);
        }
        sink(target, &part);
    }
}

static void write_values(const void *target, const row_part *part) {
    const rows_job *job = target;
    const view to = job->to;
    if (!job->scatter) {
        write_floats(&to, part->row, part->first, part->count, part->values);
        return;
    }
    for (int i = 0; i < part->count; i++) {
        int64_t index = view_index(&to, part->row, job->scatter[part->first + i]);
        store_float(to.data, to.dtype, index, part->values[i]);
    }
}

static void write_codes(const void *target, const row_part *part) {
    const rows_job *job = target;
    int64_t scale_col = job->scales.cols > 1 ? part->first / X_SCALE_COLS : 0;
    *(float *)view_address(&job->scales, part->row, scale_col) = part->scale;

    uint8_t *to = view_address(&job->to, part->row, part->first), pairs[X_SCALE_COLS / 2];
    if (job->to.dtype != DTYPE_I4) {
        memcpy(to, part->codes, (size_t)part->count);
        return;
    }
    ACROSS(i, X_SCALE_COLS / 2) {
        pairs[i] = (uint8_t)((part->codes[2 * i] & 15) | part->codes[2 * i + 1] << 4);
    }
    memcpy(to, pairs, (size_t)ceil_div(part->count, 2));
}

static void run_rows(const rows_job *job, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        pass_row(job, row, job->scales.cols > 1, job->x_codes ? write_codes : write_values, job);
}

#endif
