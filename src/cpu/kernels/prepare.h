/* Lays X out for a product: the activation pass, with strips as its output. */
#ifndef NMM_CPU_KERNELS_PREPARE_H
#define NMM_CPU_KERNELS_PREPARE_H

#include "cpu/kernels/fixed_order.h"
#include "cpu/kernels/reorder.h"
#include "cpu/kernels/rows.h"

PORTABLE uint8_t *strip_at(const product *p, int64_t row, int64_t col_block) {
    return p->strips + (col_block * p->y.rows + row) * strip_bytes(p->layout);
}

typedef struct strip_target {
    const product *product;
    bool reorders;
    reordering order; /* of X's codes in a chunk, so that each meets its weight */
} strip_target;

ROUTINE reordering x_reordering(const layout *l) {
    uint8_t sources[CHUNK_COLS];
    KEEP_ROLLED for (int at = 0; at < CHUNK_COLS; at++) {
        int half = at / 16, word = at / 4 % 4, byte = at % 4;
        int to = borrows_coding(l) ? nibble_column(ORDER_HALVES, word, 2 * byte + half) : at;
        bool trades = l->values == VALUES_TABLE && has_halves(l); /* see trade_byte_pairs() */
        int stored = trades ? byte / 2 * 16 + 4 * word + 2 * half + byte % 2 : at;
        sources[to] = (uint8_t)stored_column(l, stored);
    }
    return make_reordering(sources);
}

PORTABLE int sum_codes(const int8_t *codes, int count) {
    int16_t sum = 0;
    ACROSS(i, count) sum = (int16_t)(sum + codes[i]);
    return sum;
}

static void fill_integer_strip(const product *p, const row_part *part) {
    const layout *l = p->layout;
    integer_strip *strip = (integer_strip *)strip_at(p, part->row, part->first / BLOCK_COLS);
    const int8_t *codes = (const int8_t *)part->codes;
    memcpy(strip->codes, codes, sizeof strip->codes);
    int excess = integer_excess(l);
    if (has_halves(l)) {
        for (int half = 0; half < 2 * BLOCK_CHUNKS; half++, codes += CHUNK_COLS / 2)
            strip->corrections[half] = -sum_codes(codes, CHUNK_COLS / 2) * excess;
        return;
    }
    int32_t sum = 0, run = sums_exactly(l) ? BLOCK_CHUNKS : dot_chunks(coding_of(l), l);
    EACH(i, BLOCK_CHUNKS) {
        int chunk = BLOCK_CHUNKS - 1 - i;
        sum += sum_codes(&codes[(int64_t)chunk * CHUNK_COLS], CHUNK_COLS);
        strip->corrections[chunk] = -sum * excess;
        if (l->has_offsets) x_sums_at(p, part->row, part->first / BLOCK_COLS)[chunk] = (float)sum;
        if (!(chunk & (run - 1))) sum = 0;
    }
    if (sums_exactly(l) && part->first)
        ((integer_strip *)strip_at(p, part->row, 0))->corrections[0] += strip->corrections[0];
}

ROUTINE void sum_chunks(const float *values, float sums[BLOCK_CHUNKS]) {
    for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++, values += CHUNK_COLS) {
        float four[4] = {0};
        EACH(at, CHUNK_COLS / 4)
            EACH(i, 4) four[i] += values[4 * at + i];
        sums[chunk] = (four[0] + four[1]) + (four[2] + four[3]);
    }
}

static void fill_float_strip(const product *p, const row_part *part) {
    const layout *l = p->layout;
    float *restrict values = (float *)strip_at(p, part->row, part->first / BLOCK_COLS);
    const uint8_t *codes = part->codes;
    float scale = l->x_group ? part->scale : 1.0F;
    if (l->x_codes)
        ACROSS(i, BLOCK_COLS) values[i] = e4m3_to_float(codes[i]) * scale;
    else
        EACH(v, BLOCK_COLS / LANES)
            store_words(&values[v * LANES], load_words(&part->values[v * LANES]));
    if (l->has_offsets) sum_chunks(values, x_sums_at(p, part->row, part->first / BLOCK_COLS));
    if (p->fixed_order && p->panel_cols) chain_strip(l, (float_strip *)values);
}

static void fill_strip(const void *target, const row_part *given) {
    const strip_target *to = target;
    const product *p = to->product;
    row_part part = *given;
    cell_bytes codes[BLOCK_CHUNKS][2];
    if (to->reorders) {
        part.codes = memcpy(codes, given->codes, sizeof codes);
        KEEP_ROLLED for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++)
            reorder(&to->order, codes[chunk]);
    }
    p->x_scales[part.row] = p->layout->x_codes && !p->layout->x_group ? part.scale : 1.0F;
    if (multiplies_integers(p->layout)) fill_integer_strip(p, &part);
    else fill_float_strip(p, &part);
}

/* As pass_row(), for an X that is codes already. */
static void pass_codes(const rows_job *job, int64_t row, part_sink sink, const void *target) {
    const view from = job->from;
    for (int64_t first = 0; first < from.cols; first += X_SCALE_COLS) {
        uint8_t codes[X_SCALE_COLS] = {0};
        row_part part = {.row = row, .first = first, .codes = codes};
        part.count = (int)smaller(X_SCALE_COLS, from.cols - first);
        part.scale = view_float(&job->scales, row, job->scales.cols > 1 ? first / X_SCALE_COLS : 0);
        if (from.dtype != DTYPE_I4 && from.col_stride == 1)
            memcpy(codes, view_address(&from, row, first), (size_t)part.count);
        else
            for (int i = 0; i < part.count; i++) codes[i] = view_byte(&from, row, first + i);
        sink(target, &part);
    }
}

static void prepare_row(const product *p, int64_t row) {
    const layout *l = p->layout;
    strip_target to = {p, multiplies_integers(l) ? l->order != ORDER_BYTES : borrows_coding(l)};
    if (to.reorders) to.order = x_reordering(l);
    if (!dtype_is_float(p->source.from.dtype)) pass_codes(&p->source, row, fill_strip, &to);
    else pass_row(&p->source, row, l->x_group != 0, fill_strip, &to);
}

#endif
