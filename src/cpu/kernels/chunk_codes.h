/* Between a chunk's weights and its codes. These give the bits that portable/codes.h gives. */
#ifndef NMM_CPU_KERNELS_CHUNK_CODES_H
#define NMM_CPU_KERNELS_CHUNK_CODES_H

#include "cpu/kernels/floats.h"
#include "portable/codes.h"

#define CHUNK_PAIRS (CHUNK_COLS / 2)

/* The nearest entry to each point. There are CHUNK_COLS / dims points, stored by dimension. */
PORTABLE void nearest_points(int dims, const float *table, int entries, const float *points,
                             int *picked) {
    int count = CHUNK_COLS / dims;
    floats least[CHUNK_COLS / LANES];
    words best[CHUNK_COLS / LANES];
    EACH(v, count / LANES) least[v] = splat(INFINITY), best[v] = (words){0};
    for (int64_t entry = 0; entry < entries; entry++) {
        EACH(v, count / LANES) {
            const float *point = points + (int64_t)v * LANES;
            floats a = (floats)load_words(point) - table[dims * entry];
            floats distance = (floats)((words)a & 0x7FFFFFFFU);
            if (dims == 2) {
                floats b = (floats)load_words(point + count) - table[2 * entry + 1];
                distance = a * a + b * b;
            }
            best[v] =
                select_lanes((words)(distance < least[v]), (words){0} + (uint32_t)entry, best[v]);
            least[v] = lesser_lanes(distance, least[v]);
        }
    }
    memcpy(picked, best, count * sizeof *picked);
}

PORTABLE void encode_pairs(const layout *l, const float *table, int64_t columns,
                           const float ratios[CHUNK_COLS], int *restrict codes) {
    int bits = l->bits, picked[CHUNK_PAIRS];
    float points[2][CHUNK_PAIRS];
    ACROSS(i, CHUNK_PAIRS) points[0][i] = ratios[2 * i], points[1][i] = ratios[2 * i + 1];
    nearest_points(2, table, 1 << 2 * bits, (const float *)points, picked);
    ACROSS(i, CHUNK_PAIRS) {
        codes[2 * i] = picked[i] >> bits;
        codes[2 * i + 1] = picked[i] & ((1 << bits) - 1);
    }
    if (columns < CHUNK_COLS && columns % 2) {
        int64_t octet = columns / 8 * 8;
        nearest_pairs(table, bits, ratios + octet, columns - octet, codes + octet);
    }
}

/* `columns` counts from the chunk's first to K. */
ROUTINE void encode_chunk(const layout *l, const float *table, group_scale g, int64_t columns,
                          const float *restrict weights, int *restrict codes) {
    float ratios[CHUNK_COLS];
    EACH(v, CHUNK_COLS / LANES) {
        floats ratio = g.scale > 0 ? (floats)load_words(&weights[v * LANES]) / g.scale : splat(0);
        store_words(&ratios[v * LANES], (words)ratio);
    }
    if (l->values == VALUES_UNIFORM) {
        float low = (float)-g.zero, high = (float)((1 << l->bits) - 1 - g.zero);
        ACROSS(i, CHUNK_COLS) codes[i] = round_clamped(ratios[i], low, high) + g.zero;
    } else if (l->values == VALUES_E4M3) {
        ACROSS(i, CHUNK_COLS) codes[i] = float_to_e4m3(ratios[i]);
    } else if (l->values == VALUES_TABLE) {
        nearest_points(1, table, 1 << l->bits, ratios, codes);
    } else {
        encode_pairs(l, table, columns, ratios, codes);
    }
}

ROUTINE void decode_chunk(const layout *l, const float *table, group_scale g,
                          const int *restrict codes, float *restrict weights) {
    if (l->values == VALUES_UNIFORM) {
        ACROSS(i, CHUNK_COLS) weights[i] = (float)(codes[i] - g.zero) * g.scale;
    } else if (l->values == VALUES_E4M3) {
        ACROSS(i, CHUNK_COLS) weights[i] = e4m3_to_float((uint32_t)codes[i]) * g.scale;
    } else if (l->values == VALUES_TABLE) {
        ACROSS(i, CHUNK_COLS) weights[i] = table[codes[i]] * g.scale;
    } else {
        ACROSS(i, CHUNK_COLS) weights[i] = table[table_index(l, codes, i)] * g.scale;
    }
}

#endif
