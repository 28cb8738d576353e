/* From weights to codes and back, an octet at a time. */
#ifndef NMM_PORTABLE_CODES_H
#define NMM_PORTABLE_CODES_H

#include "portable/activations.h"
#include "portable/weight_job.h"

/* What the codes of one group are measured by. Without stored zeros, `zero` is the implied one. */
typedef struct group_scale {
    float scale;
    int zero;
    float offset;
} group_scale;

PORTABLE int implied_zero(const layout *l) {
    return l->values == VALUES_UNIFORM && !l->has_offsets ? 1 << (l->bits - 1) : 0;
}

PORTABLE void nearest_entries(const float *table, int entries, const float ratios[8],
                              int codes[8]) {
    float least[8];
    EACH(i, 8) least[i] = bits_float(F32_INFINITY_BITS), codes[i] = 0;
    for (int entry = 0; entry < entries; entry++) {
        float value = table[entry];
        EACH(i, 8) {
            float distance = fabsf(ratios[i] - value);
            codes[i] = distance < least[i] ? entry : codes[i];
            least[i] = lesser(distance, least[i]);
        }
    }
}

/* The same for a table that ascends, by counting the borders below each ratio. */
PORTABLE void nearest_ascending(table_borders borders, int bits, const float ratios[8],
                                int codes[8]) {
    EACH(i, 8) codes[i] = 0;
    EACH(border, 15) {
        if (border == (1 << bits) - 1) break;
        EACH(i, 8) codes[i] += ratios[i] > borders.at[border];
    }
}

/* The last column of an odd K pairs with code 0, so it picks among those pairs by itself. */
PORTABLE void nearest_pairs(const float *table, int bits, const float ratios[8], int64_t columns,
                            int codes[8]) {
    int low_mask = (1 << bits) - 1, picked[4];
    float least[4];
    EACH(i, 4) least[i] = bits_float(F32_INFINITY_BITS), picked[i] = 0;
    for (int entry = 0; entry < 1 << 2 * bits; entry++) {
        float first = table[2 * entry], second = table[2 * entry + 1];
        float second_alone = entry & low_mask ? bits_float(F32_INFINITY_BITS) : 0.0F;
        EACH(i, 4) {
            float a = ratios[2 * i] - first, b = ratios[2 * i + 1] - second;
            float distance = a * a + (2 * i + 1 < columns ? b * b : second_alone);
            picked[i] = distance < least[i] ? entry : picked[i];
            least[i] = lesser(distance, least[i]);
        }
    }
    EACH(i, 4) codes[2 * i] = picked[i] >> bits, codes[2 * i + 1] = picked[i] & low_mask;
}

/* The nearest codes to the weights from column `col` on. */
PORTABLE void encode_octet(const weight_job *job, group_scale g, int64_t col,
                           const float weights[8], int codes[8]) {
    const layout *l = &job->layout;
    float ratios[8];
    ratios_to(g.scale, true, weights, ratios);
    if (l->values == VALUES_UNIFORM) {
        float low = (float)-g.zero, high = (float)((1 << l->bits) - 1 - g.zero);
        EACH(i, 8) codes[i] = round_clamped(ratios[i], low, high) + g.zero;
    } else if (l->values == VALUES_E4M3) {
        EACH(i, 8) codes[i] = float_to_e4m3(ratios[i]);
    } else if (l->values == VALUES_TABLE) {
        if (l->is_e2m1)
            EACH(i, 8) codes[i] = float_to_e2m1(ratios[i]);
        else if (job->table_ascends) nearest_ascending(job->borders, l->bits, ratios, codes);
        else nearest_entries(job->table, 1 << l->bits, ratios, codes);
    } else {
        nearest_pairs(job->table, l->bits, ratios, l->k - col, codes);
    }
}

/* The index in the table of the value of code `i` of an octet. */
PORTABLE int table_index(const layout *l, const int codes[8], int i) {
    if (l->values == VALUES_TABLE) return codes[i];
    return (codes[i & ~1] << l->bits | codes[i | 1]) * 2 + i % 2;
}

PORTABLE void decode_octet(const layout *l, const float *table, group_scale g, const int codes[8],
                           float weights[8]) {
    if (l->values == VALUES_UNIFORM) {
        EACH(i, 8) weights[i] = (float)(codes[i] - g.zero) * g.scale - g.offset;
    } else if (l->values == VALUES_E4M3) {
        EACH(i, 8) weights[i] = e4m3_to_float((uint32_t)codes[i]) * g.scale;
    } else {
        EACH(i, 8) weights[i] = table[table_index(l, codes, i)] * g.scale;
    }
}

#endif
