/* TASK_PACK, whose item is one row of one block; TASK_UNPACK and TASK_DEQUANTIZE, whose item is one
 * chunk. */
#ifndef NMM_PORTABLE_PACK_ITEMS_H
#define NMM_PORTABLE_PACK_ITEMS_H

#include "portable/chunk.h"
#include "portable/codes.h"
#include "portable/team.h"
#include "portable/weight_job.h"

PORTABLE int plain_code_bits(const weight_job *job) {
    return job->byte_codes ? 8 : job->layout.bits;
}

PORTABLE group_scale plain_scale(const weight_job *job, int64_t row, int64_t col) {
    const layout *l = &job->layout;
    int64_t group = scale_col(l, col);
    group_scale g = {
        load_scale(view_address(&job->scales, scale_row(l, row), group), l->scale_dtype, 0),
        l->has_zeros ? view_byte(&job->zeros, row, group) : implied_zero(l)};
    return g;
}

PORTABLE group_scale packed_scale(const layout *l, const uint8_t *packed, int64_t row,
                                  int64_t col) {
    group_scale g = {load_scale(packed + scale_offset(l, row, col), l->scale_dtype, 0),
                     l->has_zeros ? packed[zero_offset(l, row, col)] : implied_zero(l)};
    return g;
}

/* The columns of a chunk under one scale. */
PORTABLE int scale_step(const layout *l) {
    return l->block_groups > BLOCK_CHUNKS ? CHUNK_COLS / 2 : CHUNK_COLS;
}

PORTABLE float *packed_row_scale(const weight_job *job, int64_t row) {
    return (float *)(job->packed + job->layout.row_scales_at) + row;
}

/* Stores the scale and zero at (row, col), if it is the first to use their place. */
PORTABLE void pack_scale(const weight_job *job, int64_t row, int64_t col, group_scale g) {
    const layout *l = &job->layout;
    if ((int)col * (uint32_t)(l->block_groups > 1 ? l->block_groups : 1) % BLOCK_COLS != 0) return;
    if (l->has_zeros) job->packed[zero_offset(l, row, col)] = (uint8_t)g.zero;
    if (!l->group && col > 0) return;
    uint8_t *place = job->packed + scale_offset(l, row, col);
    if (l->scale_rows > 1) {
        if (row % BLOCK_ROWS != 0) return;
        for (int i = 0; i < l->block_bytes - l->scales_in_block; i++) place[i] = 0;
    }
    store_scale(place, l->scale_dtype, 0, g.scale);
}

/* What stands once for each row. */
PORTABLE void pack_row_terms(const weight_job *job, int64_t row) {
    const layout *l = &job->layout;
    if (has_two_scales(l)) *packed_row_scale(job, row) = row < l->n ? plain_row_scale(job, row) : 0;
    if (!has_max_scale_exponents(l)) return;
    uint32_t largest = 0;
    for (int64_t group = 0; row < l->n && group < l->groups; group++)
        largest = max_u32(largest, magnitude_bits(plain_scale(job, row, group * l->group).scale));
    job->packed[l->max_scale_exponents_at + row] =
        (uint8_t)(float_to_bf16(bits_float(largest)) >> 7);
}

/* The chunk's codes as they are stored, from plain codes or from dense weights. */
PORTABLE void source_chunk(const weight_job *job, int64_t row, int64_t col, int codes[CHUNK_COLS]) {
    const layout *l = &job->layout;
    group_scale g = {0, 0};
    EACH(octet, CHUNK_COLS / 8) {
        int at = 8 * octet;
        if (job->codes.data) {
            read_plain_octet(&job->codes, plain_code_bits(job), row, col + at, codes + at);
        } else {
            float weights[8];
            load_octet(&job->dense, row - job->first_row, col + at, weights);
            if (at % scale_step(l) == 0 && col + at < l->k) {
                g = plain_scale(job, row, col + at);
                g.scale *= plain_row_scale(job, row);
            }
            encode_octet(job, g, col + at, weights, codes + at);
        }
    }
    int columns = (int)(l->k - col);
    EACH(i, CHUNK_COLS) codes[i] = i < columns ? codes[i] ^ stored_flip(l) : 0;
}

PORTABLE void pack_row_of_block(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t block = item / BLOCK_ROWS, band = block / l->col_blocks;
    int64_t row = job->first_row + band * BLOCK_ROWS + item % BLOCK_ROWS;
    int64_t first_col = (block - band * l->col_blocks) * BLOCK_COLS;
    uint8_t *first_cell = job->packed + cells_offset(l, row, first_col);
    if (first_col == 0) pack_row_terms(job, row);
    cell cells[4] = {{{0}}};
    KEEP_ROLLED
    for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++) {
        int64_t col = first_col + (int64_t)chunk * CHUNK_COLS;
        int codes[CHUNK_COLS] = {0};
        if (row < l->n && col < l->k) source_chunk(job, row, col, codes);
        for (int64_t at = col; at < col + CHUNK_COLS; at += scale_step(l)) {
            group_scale g = {0, 0};
            if (row < l->n && (at < l->k || l->scale_dtype == DTYPE_E8M0))
                g = plain_scale(job, row, smaller(at, l->k - 1));
            pack_scale(job, row, at, g);
        }
        if (l->bits < 8) {
            merge_nibbles(l->bits, chunk, codes_to_nibbles(l->order, codes), cells);
            continue;
        }
        EACH(half, 2) {
            cell bytes = codes_to_bytes(l->order, &codes[half ? 16 : 0]);
            move_16_bytes(first_cell + (int64_t)(2 * chunk + half) * CELL_STRIDE, &bytes);
        }
    }
    EACH(c, 4) {
        if (c < l->bits && l->bits < 8)
            move_16_bytes(first_cell + (int64_t)c * CELL_STRIDE, &cells[c]);
    }
}

/* Finds an item's chunk; false if it is all padding. */
PORTABLE bool locate_chunk(const weight_job *job, int64_t item, int64_t *row, int64_t *col) {
    int64_t chunks = job->layout.col_blocks * BLOCK_CHUNKS, index = item / chunks;
    *row = job->first_row + index;
    *col = (item - index * chunks) * CHUNK_COLS;
    return *col < job->layout.k;
}

PORTABLE void unpack_scale(const weight_job *job, int64_t row, int64_t col) {
    const layout *l = &job->layout;
    int64_t band = scale_row(l, row), group = scale_col(l, col);
    if (row != band * l->scale_rows || col != group * l->group) return;
    group_scale g = packed_scale(l, job->packed, row, col);
    if (job->scales.data)
        store_scale(view_address(&job->scales, band, group), l->scale_dtype, 0, g.scale);
    if (job->zeros.data) *view_address(&job->zeros, row, group) = (uint8_t)g.zero;
    if (job->row_scales.data && !col)
        *(float *)view_address(&job->row_scales, row, 0) = *packed_row_scale(job, row);
}

PORTABLE void unpack_chunk(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t row, col;
    if (!locate_chunk(job, item, &row, &col)) return;
    if (job->codes.data) {
        int codes[CHUNK_COLS];
        read_packed_chunk(l, job->packed, row, col, codes);
        EACH(octet, CHUNK_COLS / 8) {
            int at = 8 * octet;
            write_plain_octet(&job->codes, plain_code_bits(job), row, col + at, codes + at);
        }
    }
    for (int64_t at = col; at < smaller(col + CHUNK_COLS, l->k); at += scale_step(l))
        unpack_scale(job, row, at);
}

PORTABLE void dequantize_chunk(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t row, col;
    if (!locate_chunk(job, item, &row, &col)) return;
    int codes[CHUNK_COLS];
    read_packed_chunk(l, job->packed, row, col, codes);
    group_scale g = {0, 0};
    EACH(octet, CHUNK_COLS / 8) {
        int at = 8 * octet;
        float weights[8];
        if (at % scale_step(l) == 0) g = packed_scale(l, job->packed, row, col + at);
        decode_octet(l, (const float *)(job->packed + l->table_at), g, codes + at, weights);
        if (has_two_scales(l))
            EACH(i, 8) weights[i] *= *packed_row_scale(job, row);
        store_octet(&job->dense, row - job->first_row, col + at, weights);
    }
}

#endif
