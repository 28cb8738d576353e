/* TASK_PACK, whose item is one row of one block; TASK_UNPACK and TASK_DEQUANTIZE, whose item is one
 * chunk. */
#ifndef NMM_PORTABLE_PACK_ITEMS_H
#define NMM_PORTABLE_PACK_ITEMS_H

#include "portable/chunk.h"
#include "portable/pack_scales.h"
#include "portable/team.h"
#include "portable/weight_job.h"

PORTABLE int plain_code_bits(const weight_job *job) {
    return job->byte_codes ? 8 : job->layout.bits;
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
    for (int i = 0; i < l->super_scales; i++)
        *packed_super_scale(job, row, first_col, i) =
            row < l->n ? *plain_super_scale(job, row, first_col, i) : 0;
    cell cells[4] = {{{0}}}; /* that several chunks may share */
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
        if (!decodes_bytes(l->bits)) {
            merge_nibbles(l->bits, chunk, codes_to_nibbles(l->order, codes), cells);
            continue;
        }
        cell lower = {{0}};
        EACH(half, 2) {
            cell bytes = codes_to_bytes(l->order, &codes[half ? 16 : 0]);
            if (l->bits == 8) store_cell(first_cell, 2 * chunk + half, bytes);
            else split_bytes(l->bits, chunk, half, bytes, &lower, cells);
        }
        if (l->bits < 8) store_cell(first_cell, chunk, lower);
    }
    int first_shared = decodes_bytes(l->bits) ? BLOCK_CHUNKS : 0;
    EACH(c, 4) {
        if (first_shared + c < l->bits && l->bits < 8)
            store_cell(first_cell, first_shared + c, cells[c]);
    }
}

/* Finds an item's chunk; false if it is all padding. */
PORTABLE bool locate_chunk(const weight_job *job, int64_t item, int64_t *row, int64_t *col) {
    int64_t chunks = job->layout.col_blocks * BLOCK_CHUNKS, index = item / chunks;
    *row = job->first_row + index;
    *col = (item - index * chunks) * CHUNK_COLS;
    return *col < job->layout.k;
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
        if (at % scale_step(l) == 0)
            g = with_super_scales(job, row, col, packed_scale(l, job->packed, row, col + at));
        decode_octet(l, (const float *)(job->packed + l->table_at), g, codes + at, weights);
        if (has_two_scales(l))
            EACH(i, 8) weights[i] *= *packed_row_scale(job, row);
        store_octet(&job->dense, row - job->first_row, col + at, weights);
    }
}

#endif
