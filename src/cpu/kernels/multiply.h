/* One tile of a product. */
#ifndef NMM_CPU_KERNELS_MULTIPLY_H
#define NMM_CPU_KERNELS_MULTIPLY_H

#include "cpu/cpu.h"

static void read_chunk(const layout *l, const uint8_t *cells, int chunk, uint8_t *codes) {
    if (l->bits == 8) {
        EACH(i, CHUNK_COLS) {
            int col = i / 16 * 16 + byte_column(l->order, i / 4 % 4, i % 4);
            codes[col] = cells[(2 * chunk + i / 16) * CELL_STRIDE + i % 16] ^ stored_flip(l);
        }
        return;
    }
    EACH(word, 4) {
        const uint32_t *words = (const uint32_t *)cells + word;
        const int64_t stride = CELL_STRIDE / 4;
        uint32_t nibbles = l->bits == 2 ? words[chunk / 2 * stride] >> chunk % 2 * 2
                           : l->bits == 3 && chunk == 3
                               ? gather_spare_bits(words[0], words[stride], words[2 * stride])
                               : words[chunk * stride];
        EACH(i, 8) {
            codes[nibble_column(l->order, word, i)] =
                (nibbles >> 4 * i & ((1 << l->bits) - 1)) ^ stored_flip(l);
        }
    }
}

static void decode_chunk(const layout *l, const uint8_t *weight, int64_t n, int64_t col,
                         float *values) {
    uint8_t codes[CHUNK_COLS];
    read_chunk(l, weight + cells_offset(l, n, col), col % BLOCK_COLS / CHUNK_COLS, codes);
    const float *table = (const float *)(weight + l->table_at);
    int zero = l->has_zeros ? weight[zero_offset(l, n, col)] : 1 << (l->bits - 1);
    for (int i = 0; i < CHUNK_COLS; i++) {
        values[i] = l->values == VALUES_UNIFORM ? (float)(codes[i] - zero)
                    : l->values == VALUES_E4M3  ? e4m3_to_float(codes[i])
                    : l->values == VALUES_TABLE
                        ? table[codes[i]]
                        : table[(codes[i & ~1] << l->bits | codes[i | 1]) * 2 + i % 2];
    }
}

static void multiply(const product *p, int64_t first_m, int64_t first_n) {
    const layout *l = p->layout;
    const operands *o = p->operands;
    int rows = (int)smaller(TILE_M, o->y.rows - first_m);
    bool block_scales = l->scale_rows > 1;
    bool exact = l->x_codes && l->x_codes != DTYPE_E4M3 && !l->group;
    for (int64_t n = first_n; n < smaller(first_n + BLOCK_ROWS, l->n); n++) {
        double sums[TILE_M] = {0};
        for (int64_t col = 0; col < l->k; col += CHUNK_COLS) {
            float w[CHUNK_COLS];
            decode_chunk(l, o->weight, n, col, w);
            float scale = load_float(o->weight + scale_offset(l, n, col), l->scale_dtype, 0);
            int count = (int)smaller(CHUNK_COLS, l->k - col);
            for (int r = 0; r < rows; r++) {
                const uint8_t *x = view_address(&p->x, first_m + r, col);
                double sum = 0;
                for (int i = 0; i < count; i++) {
                    if (!l->x_codes) sum += (double)((const float *)x)[i] * w[i];
                    else if (l->x_codes == DTYPE_E4M3)
                        sum += e4m3_to_float(x[i * p->x.col_stride]) * w[i];
                    else sum += (float)(int8_t)view_byte(&p->x, first_m + r, col + i) * w[i];
                }
                if (block_scales) sum *= view_float(&p->x_scales, first_m + r, col / X_SCALE_COLS);
                sums[r] += exact ? sum : sum * scale;
            }
        }
        for (int r = 0; r < rows; r++) {
            float y = (float)sums[r];
            if (l->x_codes && !block_scales) y *= view_float(&p->x_scales, first_m + r, 0);
            if (exact) y *= load_float(o->weight + l->row_scales_at, l->scale_dtype, n);
            if (o->bias.data) y += view_float(&o->bias, 0, n);
            store_float(o->y.data, o->y.dtype, view_index(&o->y, first_m + r, n), y);
        }
    }
}

#endif
