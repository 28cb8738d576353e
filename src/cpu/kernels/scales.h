/* TASK_CHOOSE_SCALES on vectors. It gives the bits that portable/choose_scales.h gives. */
#ifndef NMM_CPU_KERNELS_SCALES_H
#define NMM_CPU_KERNELS_SCALES_H

#include "cpu/kernels/chunk_codes.h"
#include "portable/choose_scales.h"

#define EACH_PART(r, c, span)                                                                      \
    for (int64_t(r) = (span)->row; (r) < (span)->rows_end; (r)++)                                  \
        for (int64_t(c) = (span)->col; (c) < (span)->cols_end; (c) += BLOCK_COLS)

/* Reads a span's columns from `col` on, with zeros up to the next chunk. Returns how many. */
PORTABLE int read_chunks(const weight_job *job, const group_span *span, int64_t row, int64_t col,
                         float weights[BLOCK_COLS]) {
    int count = (int)smaller(BLOCK_COLS, span->cols_end - col);
    if (count % CHUNK_COLS) read_padded(&job->dense, row, col, span->cols_end, weights);
    else read_floats(&job->dense, row, col, count, weights);
    return count;
}

/* As signed integers, bits order the positive floats; as unsigned ones, the negative floats. */
PORTABLE void measure_reach(const weight_job *job, group_span *span) {
    int32_t above = 0;
    uint32_t below = 0x80000000U;
    EACH_PART(row, col, span) {
        float weights[BLOCK_COLS];
        int count = read_chunks(job, span, row, col, weights);
        ACROSS(i, (count + CHUNK_COLS - 1) & -CHUNK_COLS) {
            uint32_t bits = float_bits(weights[i]);
            above = (int32_t)bits > above ? (int32_t)bits : above;
            below = max_u32(bits, below);
        }
    }
    span->above = bits_float((uint32_t)above);
    span->below = -bits_float(below);
}

ROUTINE uint64_t chunk_error(const weight_job *job, group_scale g, float relative, int64_t col,
                             const float *restrict weights) {
    int64_t columns = job->layout.k - col;
    int codes[CHUNK_COLS];
    float errors[CHUNK_COLS];
    encode_chunk(&job->layout, job->table, g, columns, weights, codes);
    decode_chunk(&job->layout, job->table, g, codes, errors);
    ACROSS(i, CHUNK_COLS) {
        float error = (errors[i] - weights[i]) * relative;
        errors[i] = error * error;
    }
    for (int64_t i = columns; i < CHUNK_COLS; i++) errors[i] = 0;
    if (job->importance)
        for (int64_t i = 0; i < smaller(columns, CHUNK_COLS); i++)
            errors[i] *= job->importance[col + i];
    uint64_t total = 0;
    EACH(octet, CHUNK_COLS / 8) {
        float sum = 0;
        EACH(i, 8) sum += errors[8 * octet + i];
        total += (uint64_t)(int64_t)(lesser(sum, 16.0F) * 0x1p38F);
    }
    return total;
}

/* The best scale so far, in eightieths of the span's range. */
typedef struct search {
    int best;
    uint64_t least;
} search;

ROUTINE void try_scale(const weight_job *job, const group_span *span, int eightieths, search *s) {
    group_scale g = scale_for(job, span, (float)eightieths / 80);
    float relative = 1.0F / greater(greater(span->below, span->above), 1e-30F);
    uint64_t error = 0;
    EACH_PART(row, col, span) {
        float weights[BLOCK_COLS];
        int count = read_chunks(job, span, row, col, weights);
        for (int at = 0; at < count; at += CHUNK_COLS) {
            error += chunk_error(job, g, relative, col + at, weights + at);
            if (error >= s->least) return;
        }
    }
    *s = (search){eightieths, error};
}

PORTABLE float search_fraction(const weight_job *job, const group_span *span) {
    search s = {80, ~(uint64_t)0};
    for (int trial = 0; trial < COARSE_TRIALS; trial++) try_scale(job, span, 80 - 5 * trial, &s);
    for (int centre = s.best, step = -FINE_TRIALS / 2; step <= FINE_TRIALS / 2; step++)
        if (step) try_scale(job, span, centre + step, &s);
    return (float)s.best / 80;
}

/* Chooses the scales of the rows that share them with `row`, if it is their first. */
static void choose_row_scales(const weight_job *job, int64_t row) {
    const layout *l = &job->layout;
    if (row % l->scale_rows) return;
    int64_t band = scale_row(l, job->first_row + row), width = l->group ? l->group : l->k;
    group_span span = {.row = row, .rows_end = smaller(row + l->scale_rows, job->rows)};
    for (int64_t group = 0; group < l->groups; group++) {
        span.col = group * width;
        span.cols_end = smaller(span.col + width, l->k);
        measure_reach(job, &span);
        group_scale g = scale_for(job, &span, job->search ? search_fraction(job, &span) : 1.0F);
        write_floats(&job->scales, band, group, 1, &g.scale);
        if (l->has_zeros) *view_address(&job->zeros, band, group) = (uint8_t)g.zero;
    }
}

#endif
