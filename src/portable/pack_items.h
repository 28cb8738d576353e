/* TASK_PACK, whose item is one row of one block; TASK_UNPACK, TASK_DEQUANTIZE and
 * TASK_FIND_CROWDED_QUAD, whose item is one chunk. */
#ifndef NMM_PORTABLE_PACK_ITEMS_H
#define NMM_PORTABLE_PACK_ITEMS_H

#include "portable/chunk.h"
#include "portable/pack_scales.h"
#include "portable/sparse.h"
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
            load_weights(job, row - job->first_row, col + at, weights);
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

/* The kept codes of the two chunks from `col` on. It stores their places. */
PORTABLE void source_kept_chunk(const weight_job *job, int64_t row, int64_t col,
                                int kept[CHUNK_COLS]) {
    const layout *l = &job->layout;
    EACH(half, 2) {
        int codes[CHUNK_COLS] = {0}, columns = row < l->n ? (int)(l->k - col) : 0, zero = 0;
        if (columns > 0) source_chunk(job, row, col, codes), zero = plain_scale(job, row, col).zero;
        *chunk_places(l, job->packed, row, col) =
            compress_chunk(l, zero, columns, codes, &kept[half ? CHUNK_COLS / 2 : 0]);
        col += CHUNK_COLS;
    }
}

PORTABLE void pack_row_of_block(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t block = item / BLOCK_ROWS, band = block / l->col_blocks;
    int64_t row = job->first_row + band * BLOCK_ROWS + item % BLOCK_ROWS;
    int64_t first_col = (block - band * l->col_blocks) * BLOCK_COLS;
    uint8_t *first_cell = job->packed + cells_offset(l, row, first_col);
    pack_scales_of_block(job, row, first_col);
    cell cells[4] = {{{0}}}; /* that several chunks may share */
    KEEP_ROLLED
    for (int chunk = 0; chunk < BLOCK_CHUNKS >> l->is_sparse; chunk++) {
        int64_t col = first_col + ((int64_t)chunk * CHUNK_COLS << l->is_sparse);
        int codes[CHUNK_COLS] = {0};
        if (l->is_sparse) source_kept_chunk(job, row, col, codes);
        else if (row < l->n && col < l->k) source_chunk(job, row, col, codes);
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
        if (first_shared + c < code_cells(l) && l->bits < 8)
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

/* The codes from (row, col) on, `col` being a multiple of 32. Those past K are zeros. */
PORTABLE void read_packed_chunk(const weight_job *job, int64_t row, int64_t col,
                                int codes[CHUNK_COLS]) {
    const layout *l = &job->layout;
    int chunk = (int)(col % BLOCK_COLS) / CHUNK_COLS, columns = (int)(l->k - col);
    read_stored_chunk(l, job->packed + cells_offset(l, row, col), chunk >> l->is_sparse, codes);
    if (l->is_sparse) {
        int kept[CHUNK_COLS / 2];
        EACH(i, CHUNK_COLS / 2) kept[i] = chunk % 2 ? codes[CHUNK_COLS / 2 + i] : codes[i];
        expand_chunk(*chunk_places(l, job->packed, row, col),
                     packed_scale(l, job->packed, row, col).zero, kept, codes);
    }
    EACH(i, CHUNK_COLS) codes[i] = i < columns ? codes[i] : 0;
}

PORTABLE void find_crowded_quad(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t row, col;
    if (!locate_chunk(job, item, &row, &col)) return;
    int codes[CHUNK_COLS], zero = plain_scale(job, row, col).zero, needed = 0;
    source_chunk(job, row, col, codes);
    EACH(i, CHUNK_COLS) {
        if (i % QUAD == 0) needed = 0;
        needed += col + i < l->k && code_rank(l, zero, codes[i] ^ stored_flip(l)) == 2;
        if (needed > 2) lower_atomically(job->fault, (uint64_t)(row * l->k + col + i));
    }
}

PORTABLE void unpack_chunk(const weight_job *job, int64_t item) {
    const layout *l = &job->layout;
    int64_t row, col;
    if (!locate_chunk(job, item, &row, &col)) return;
    if (job->codes.data) {
        int codes[CHUNK_COLS];
        read_packed_chunk(job, row, col, codes);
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
    read_packed_chunk(job, row, col, codes);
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
