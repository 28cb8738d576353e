/* The weight jobs on vectors, a row at a time. They give the bytes of portable/weight_items.h. */
#ifndef NMM_CPU_KERNELS_WEIGHTS_H
#define NMM_CPU_KERNELS_WEIGHTS_H

#include "cpu/kernel_set.h"
#include "cpu/kernels/cells.h"
#include "cpu/kernels/scales.h"
#include "portable/pack_items.h"

static bool row_may_have_fault(const weight_job *job, int64_t row) {
    const view *v = &job->dense;
    if (!dtype_is_float(v->dtype)) {
        const uint8_t *bytes = view_address(v, row, 0);
        uint8_t mask = (uint8_t)job->faulty.mask, most = 0;
        for (int64_t i = 0; i < v->cols; i++) {
            uint8_t byte = bytes[i] & mask;
            most = byte > most ? byte : most;
        }
        return most >= job->faulty.least;
    }
    uint32_t largest = 0;
    for (int64_t col = 0; col < v->cols; col += BLOCK_COLS) {
        float values[BLOCK_COLS];
        read_padded(v, row, col, v->cols, values);
        largest = largest_magnitude(values, BLOCK_COLS, largest);
    }
    return largest >= job->faulty.least;
}

/* The bytes of a plain row that hold the block of columns from `col` on. */
PORTABLE uint8_t *plain_bytes(const weight_job *job, int64_t row, int64_t col, size_t *count) {
    int64_t bits = plain_code_bits(job), first = col / 8 * bits;
    *count = (size_t)smaller(BLOCK_OCTETS * bits, job->codes.cols - first);
    return view_address(&job->codes, row, first);
}

PORTABLE void read_plain_block(const weight_job *job, int64_t row, int64_t col,
                               uint8_t codes[BLOCK_COLS]) {
    size_t count;
    const uint8_t *from = plain_bytes(job, row, col, &count);
    if (plain_code_bits(job) == 8) {
        memcpy(codes, from, count);
        return;
    }
    uint8_t stream[BLOCK_COLS] = {0};
    memcpy(stream, from, count);
    spread_codes(job->layout.bits, stream, codes);
}

/* The columns of a block that one scale covers. */
PORTABLE int scale_span(const layout *l) { return l->block_groups > 1 ? l->group : BLOCK_COLS; }

static void pack_block_row(const weight_job *job, const reordering *r, int64_t row,
                           int64_t first_col) {
    const layout *l = &job->layout;
    int columns = row < l->n ? (int)smaller(BLOCK_COLS, l->k - first_col) : 0;
    uint8_t codes[BLOCK_COLS] = {0}, flip = (uint8_t)stored_flip(l);
    float weights[BLOCK_COLS];
    bool encodes = !job->codes.data;
    if (first_col == 0) pack_row_terms(job, row);
    if (columns && encodes)
        read_padded(&job->dense, row - job->first_row, first_col, l->k, weights);
    if (columns && !encodes) read_plain_block(job, row, first_col, codes);

    for (int at = 0; at < BLOCK_COLS;) {
        group_scale g = at < columns ? plain_scale(job, row, first_col + at) : (group_scale){0};
        pack_scale(job, row, first_col + at, g);
        for (int end = at + scale_span(l); at < end; at += CHUNK_COLS) {
            if (!encodes || at >= columns) continue;
            int wide[CHUNK_COLS];
            encode_chunk(l, job->table, g, columns - at, weights + at, wide);
            ACROSS(i, CHUNK_COLS) codes[at + i] = (uint8_t)wide[i];
        }
    }
    ACROSS(i, BLOCK_COLS) codes[i] ^= flip;
    if (columns < BLOCK_COLS) memset(codes + columns, 0, (size_t)(BLOCK_COLS - columns));

    uint8_t *cells = job->packed + cells_offset(l, row, first_col);
    if (l->bits == 2) write_cells(2, r, codes, cells);
    else if (l->bits == 3) write_cells(3, r, codes, cells);
    else if (l->bits == 4) write_cells(4, r, codes, cells);
    else write_cells(8, r, codes, cells);
}

/* Returns how many of the block's columns are real. The codes of the others are zeros. */
ROUTINE int read_block_row(const weight_job *job, const reordering *r, int64_t row, int64_t col,
                           uint8_t *restrict codes) {
    const layout *l = &job->layout;
    int columns = (int)smaller(BLOCK_COLS, l->k - col);
    read_cells(l, r, job->packed + cells_offset(l, row, col), codes);
    if (columns < BLOCK_COLS) memset(codes + columns, 0, (size_t)(BLOCK_COLS - columns));
    return columns;
}

static void unpack_block_row(const weight_job *job, const reordering *r, int64_t row,
                             int64_t first_col) {
    const layout *l = &job->layout;
    if (job->codes.data) {
        uint8_t codes[BLOCK_COLS], stream[BLOCK_COLS];
        read_block_row(job, r, row, first_col, codes);
        if (plain_code_bits(job) < 8) close_codes(l->bits, codes, stream);
        size_t count;
        uint8_t *to = plain_bytes(job, row, first_col, &count);
        memcpy(to, plain_code_bits(job) < 8 ? stream : codes, count);
    }
    if (row % l->scale_rows || (l->group ? first_col % l->group : first_col)) return;
    int64_t end = smaller(first_col + BLOCK_COLS, l->k);
    for (int64_t col = first_col; col < end; col += scale_span(l)) {
        group_scale g = packed_scale(l, job->packed, row, col);
        int64_t group = scale_col(l, col);
        if (job->scales.data) write_floats(&job->scales, scale_row(l, row), group, 1, &g.scale);
        if (job->zeros.data) *view_address(&job->zeros, row, group) = (uint8_t)g.zero;
    }
}

static void dequantize_block_row(const weight_job *job, const reordering *r, int64_t row,
                                 int64_t first_col) {
    const layout *l = &job->layout;
    uint8_t codes[BLOCK_COLS];
    int wide[BLOCK_COLS], count = read_block_row(job, r, row, first_col, codes);
    ACROSS(i, BLOCK_COLS) wide[i] = codes[i];
    float weights[BLOCK_COLS];
    for (int at = 0; at < count;) {
        group_scale g = packed_scale(l, job->packed, row, first_col + at);
        for (int end = at + scale_span(l); at < end; at += CHUNK_COLS)
            decode_chunk(l, (const float *)(job->packed + l->table_at), g, wide + at, weights + at);
    }
    write_floats(&job->dense, row - job->first_row, first_col, count, weights);
}

ROUTINE void run_weight_rows(const weight_job *job, int64_t first, int64_t end) {
    if (job->task == TASK_FIND_FAULT) {
        int64_t items = ceil_div(job->dense.cols, FAULT_SPAN);
        for (int64_t row = first; row < end; row++)
            if (row_may_have_fault(job, row))
                run_portable_items(job, row * items, (row + 1) * items);
        return;
    }
    if (job->task == TASK_CHOOSE_SCALES) {
        for (int64_t row = first; row < end; row++) choose_row_scales(job, row);
        return;
    }
    reordering r = cell_reordering(&job->layout, job->task == TASK_PACK);
    for (int64_t row = job->first_row + first; row < job->first_row + end; row++) {
        for (int64_t col = 0; col < job->layout.k; col += BLOCK_COLS) {
            if (job->task == TASK_PACK) pack_block_row(job, &r, row, col);
            else if (job->task == TASK_UNPACK) unpack_block_row(job, &r, row, col);
            else dequantize_block_row(job, &r, row, col);
        }
    }
}

#endif
