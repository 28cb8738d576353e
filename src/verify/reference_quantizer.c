#include <math.h>

#include "support/temporary.h"
#include "verify/reference.h"

/* A tie goes to the even code. */
static uint8_t nearest_e2m1(float ratio) {
    int code = 0;
    while (code < 7) {
        float middle = (ref_e2m1_value(code) + ref_e2m1_value(code + 1)) / 2;
        if (fabsf(ratio) < middle || (fabsf(ratio) == middle && code % 2 == 0)) break;
        code++;
    }
    return (uint8_t)(signbit(ratio) ? code + 8 : code);
}

static float ratio_of(float value, float scale) { return scale == 0 ? 0 : value / scale; }

static float clamp_code(const ref_weight *w, float code) {
    return fminf(fmaxf(code, 0), (float)((1 << w->bits) - 1));
}

/* The magnitude that a group's largest is mapped to. */
static float largest_value(const ref_weight *w) {
    if (w->kind == CODES_UNIFORM) return (float)(1 << (w->bits - 1)) - 0.5F;
    return ref_largest_value(w, 0, 0);
}

/* MXFP4 brings the largest weight to under 7. Subnormal e4m3 is rounded up. */
static float fp4_scale(const ref_weight *w, int64_t row, float largest) {
    if (w->format.family == NMM_MXFP4) return largest / 3.5F;
    float scale = ratio_of(largest / 6, ref_row_scale(w, row));
    return scale < 0x1p-6F ? ceilf(scale * 512) / 512 : scale;
}

static void choose_row_scale(const ref_weight *w, const float *values, int64_t row) {
    float largest = 0;
    for (int64_t col = 0; col < w->format.k; col++) largest = fmaxf(largest, fabsf(values[col]));
    set_element(&w->plain.row_scales, row, 0, largest / (6 * 448));
}

static void choose_scale(const ref_weight *w, const float *dense, int64_t band, int64_t group) {
    int64_t n = w->format.n, k = w->format.k;
    float low = 0, high = 0;
    for (int64_t row = band * w->scale_rows; row < (band + 1) * w->scale_rows && row < n; row++) {
        for (int64_t col = group * w->scale_cols; col < (group + 1) * w->scale_cols && col < k;
             col++) {
            float value = dense[row * k + col];
            if (value < low) low = value;
            if (value > high) high = value;
        }
    }
    if (w->kind == CODES_E2M1) {
        ref_set_scale(w, band, group, fp4_scale(w, band, fmaxf(-low, high)));
        return;
    }
    float scale = w->format.has_zeros ? (high - low) / (float)((1 << w->bits) - 1)
                                      : fmaxf(fabsf(low), high) / largest_value(w);
    /* Among the 64 least values of a 16-bit dtype, a scale is rounded up. */
    nmm_dtype dtype = w->format.scale_dtype;
    double step = dtype == NMM_F16 ? 0x1p-24 : 0x1p-133;
    if (dtype != NMM_F32 && scale < 64 * step) scale = (float)(ceil(scale / step) * step);
    set_element(&w->plain.scales, band, group, scale);
    if (!w->format.has_zeros) return;
    float stored = get_element(&w->plain.scales, band, group);
    set_element(&w->plain.zeros, band, group, clamp_code(w, rintf(ratio_of(-low, stored))));
}

static uint8_t nearest_entry(const ref_weight *w, float ratio) {
    const float *table = w->plain.table.data;
    int best = 0;
    for (int code = 1; code < 1 << w->bits; code++)
        if (fabsf(ratio - table[code]) < fabsf(ratio - table[best])) best = code;
    return (uint8_t)best;
}

/* A last column that stands alone can reach only the pairs whose second code is 0. */
static void nearest_pair(const ref_weight *w, const float *values, float scale, bool alone,
                         uint8_t *codes) {
    const float *table = w->plain.table.data;
    int64_t levels = 1 << w->bits, best = 0;
    float least = INFINITY;
    for (int64_t pair = 0; pair < levels * levels; pair += alone ? levels : 1) {
        float first = ratio_of(values[0], scale) - table[2 * pair];
        float second = alone ? 0 : ratio_of(values[1], scale) - table[2 * pair + 1];
        float distance = first * first + second * second;
        if (distance >= least) continue;
        least = distance;
        best = pair;
    }
    codes[0] = (uint8_t)(best / levels);
    if (!alone) codes[1] = (uint8_t)(best % levels);
}

static void choose_codes(const ref_weight *w, const float *values, int64_t row) {
    uint8_t *codes = element_address(&w->plain.codes, row, 0);
    for (int64_t col = 0; col < w->format.k; col++) {
        float scale = ref_scale(w, row, col) * ref_row_scale(w, row),
              ratio = ratio_of(values[col], scale);
        if (w->kind == CODES_UNIFORM)
            codes[col] = (uint8_t)clamp_code(w, rintf(ratio) + (float)ref_zero_point(w, row, col));
        else if (w->kind == CODES_E4M3) codes[col] = (uint8_t)encode_narrow(ratio, NMM_E4M3);
        else if (w->kind == CODES_E2M1) codes[col] = nearest_e2m1(ratio);
        else if (w->kind == CODES_TABLE) codes[col] = nearest_entry(w, ratio);
        else if (col % 2 == 0)
            nearest_pair(w, values + col, scale, col + 1 == w->format.k, codes + col);
    }
}

/* Drops the smallest of each four, twice. Of equal ones, the last goes. */
static void prune(float *values, int64_t k) {
    for (int64_t first = 0; first < k; first += 4) {
        bool dropped[4] = {false};
        for (int64_t left = k - first < 4 ? k - first : 4, count = left; left > 2; left--) {
            int least = -1;
            for (int i = 0; i < count; i++)
                if (!dropped[i] &&
                    (least < 0 || fabsf(values[first + i]) <= fabsf(values[first + least])))
                    least = i;
            dropped[least] = true;
            values[first + least] = 0;
        }
    }
}

void ref_quantize(const ref_weight *w, const nmm_array *dense) {
    int64_t n = w->format.n, k = w->format.k;
    float *values = temporary((size_t)(n * k), sizeof *values);
    for (int64_t row = 0; row < n; row++)
        ref_change_basis(w, ROW_OF_W, dense, row, values + row * k);
    for (int64_t row = 0; row < n && w->format.is_sparse; row++) prune(values + row * k, k);
    for (int64_t row = 0; row < w->plain.row_scales.rows; row++)
        choose_row_scale(w, values + row * k, row);
    for (int64_t band = 0; band < w->plain.scales.rows; band++)
        for (int64_t group = 0; group < w->plain.scales.cols; group++)
            choose_scale(w, values, band, group);
    for (int64_t row = 0; row < n; row++) choose_codes(w, values + row * k, row);
}
