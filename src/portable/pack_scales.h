/* Moving a weight's scales, zeros and offsets between the two layouts. */
#ifndef NMM_PORTABLE_PACK_SCALES_H
#define NMM_PORTABLE_PACK_SCALES_H

#include "portable/codes.h"

PORTABLE group_scale plain_scale(const weight_job *job, int64_t row, int64_t col) {
    const layout *l = &job->layout;
    int64_t group = scale_col(l, col);
    group_scale g = {
        load_scale(view_address(&job->scales, scale_row(l, row), group), l->scale_dtype, 0),
        l->has_zeros ? view_byte(&job->zeros, row, group) : implied_zero(l)};
    if (l->has_offsets)
        g.offset = load_scale(view_address(&job->zeros, row, group), l->scale_dtype, 0);
    return g;
}

PORTABLE uint16_t *plain_super_scale(const weight_job *job, int64_t row, int64_t col, int index) {
    int64_t first = col / BLOCK_COLS * job->layout.super_scales;
    return (uint16_t *)view_address(&job->super_scales, row, first + index);
}

PORTABLE uint16_t *packed_super_scale(const weight_job *job, int64_t row, int64_t col, int index) {
    return (uint16_t *)(job->packed + super_scale_offset(&job->layout, row, col, index));
}

/* From a group's stored scale and offset to their values, which fp32 holds exactly. */
PORTABLE group_scale with_super_scales(const weight_job *job, int64_t row, int64_t col,
                                       group_scale g) {
    EACH(i, 2) {
        if (i >= job->layout.super_scales) break;
        float factor = f16_to_float(job->task == TASK_PACK ? *plain_super_scale(job, row, col, i)
                                                           : *packed_super_scale(job, row, col, i));
        if (i) g.offset *= factor;
        else g.scale *= factor;
    }
    return g;
}

PORTABLE group_scale packed_scale(const layout *l, const uint8_t *packed, int64_t row,
                                  int64_t col) {
    group_scale g = {load_scale(packed + scale_offset(l, row, col), l->scale_dtype, 0),
                     l->has_zeros ? packed[zero_offset(l, row, col)] : implied_zero(l)};
    if (l->has_offsets) g.offset = load_scale(packed + zero_offset(l, row, col), l->scale_dtype, 0);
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
    if (l->has_offsets)
        store_scale(job->packed + zero_offset(l, row, col), l->scale_dtype, 0, g.offset);
    if (!l->group && col > 0) return;
    uint8_t *place = job->packed + scale_offset(l, row, col);
    if (l->scale_rows > 1) {
        if (row % BLOCK_ROWS != 0) return;
        for (int i = 0; i < l->block_bytes - l->scales_in_block; i++) place[i] = 0;
    }
    store_scale(place, l->scale_dtype, 0, g.scale);
}

/* The scale under which codes with an implied zero would reach as far as the group's can. */
PORTABLE float reach_of(const layout *l, group_scale g) {
    int middle = 1 << (l->bits - 1);
    float size = fabsf(g.scale), step = 1.0F / (float)middle;
    if (l->has_offsets) return size + fabsf(g.scale - g.offset * step);
    return l->has_zeros ? size * ((float)larger(g.zero, 2 * middle - 1 - g.zero) * step) : size;
}

/* What stands once for each row. */
PORTABLE void pack_row_terms(const weight_job *job, int64_t row) {
    const layout *l = &job->layout;
    if (has_two_scales(l)) *packed_row_scale(job, row) = row < l->n ? plain_row_scale(job, row) : 0;
    if (!has_max_scales(l)) return;
    float largest = 0;
    for (int64_t col = 0; row < l->n && col < l->k; col += l->group ? l->group : l->k) {
        group_scale g = with_super_scales(job, row, col, plain_scale(job, row, col));
        if (!l->group) g.scale = 1; /* a row's scale waits for the epilogue */
        largest = greater(reach_of(l, g), largest);
    }
    store_float(job->packed + l->max_scales_at, DTYPE_BF16, row, largest);
}

/* All but the codes of one row of a block. */
PORTABLE void pack_scales_of_block(const weight_job *job, int64_t row, int64_t first_col) {
    const layout *l = &job->layout;
    if (first_col == 0) pack_row_terms(job, row);
    for (int i = 0; i < l->super_scales; i++)
        *packed_super_scale(job, row, first_col, i) =
            row < l->n ? *plain_super_scale(job, row, first_col, i) : 0;
    for (int64_t col = first_col; col < first_col + BLOCK_COLS; col += scale_step(l)) {
        group_scale g = {0, 0};
        if (row < l->n && (col < l->k || l->scale_dtype == DTYPE_E8M0))
            g = plain_scale(job, row, smaller(col, l->k - 1));
        pack_scale(job, row, col, g);
    }
}

PORTABLE void unpack_scale(const weight_job *job, int64_t row, int64_t col) {
    const layout *l = &job->layout;
    int64_t band = scale_row(l, row), group = scale_col(l, col);
    if (row != band * l->scale_rows || col != group * l->group) return;
    group_scale g = packed_scale(l, job->packed, row, col);
    if (job->scales.data)
        store_scale(view_address(&job->scales, band, group), l->scale_dtype, 0, g.scale);
    if (job->zeros.data && l->has_offsets)
        store_scale(view_address(&job->zeros, row, group), l->scale_dtype, 0, g.offset);
    else if (job->zeros.data) *view_address(&job->zeros, row, group) = (uint8_t)g.zero;
    for (int i = 0; job->super_scales.data && col % BLOCK_COLS == 0 && i < l->super_scales; i++)
        *plain_super_scale(job, row, col, i) = *packed_super_scale(job, row, col, i);
    if (job->row_scales.data && !col)
        *(float *)view_address(&job->row_scales, row, 0) = *packed_row_scale(job, row);
}

#endif
