#include <math.h>

#include "support/temporary.h"
#include "verify/reference.h"

static const struct {
    int bits;
    code_kind kind;
    nmm_dtype x_codes;
} families[] = {
    [NMM_W4A4] = {4, CODES_UNIFORM, NMM_I4},
    [NMM_W4A8] = {4, CODES_UNIFORM, NMM_I8},
    [NMM_W8A8] = {8, CODES_UNIFORM, NMM_I8},
    [NMM_FP8] = {8, CODES_E4M3, NMM_E4M3},
    [NMM_FP8_B128] = {8, CODES_E4M3, NMM_E4M3},
    [NMM_FP8A16] = {8, CODES_E4M3, NMM_DTYPE_NONE},
    [NMM_W2A16] = {2, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_W3A16] = {3, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_W4A16] = {4, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_W8A16] = {8, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_NF2] = {2, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_NF3] = {3, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_NF4] = {4, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_LUT2] = {2, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_LUT3] = {3, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_LUT4] = {4, CODES_TABLE, NMM_DTYPE_NONE},
    [NMM_LUT2X2] = {2, CODES_PAIRS, NMM_DTYPE_NONE},
    [NMM_LUT3X2] = {3, CODES_PAIRS, NMM_DTYPE_NONE},
    [NMM_LUT4X2] = {4, CODES_PAIRS, NMM_DTYPE_NONE},
    [NMM_MXFP4] = {4, CODES_E2M1, NMM_DTYPE_NONE},
    [NMM_NVFP4] = {4, CODES_E2M1, NMM_DTYPE_NONE},
};

ref_weight ref_new_weight(const nmm_format *format) {
    int64_t n = format->n, k = format->k;
    ref_weight w = {.format = *format,
                    .bits = families[format->family].bits,
                    .kind = families[format->family].kind,
                    .x_codes = families[format->family].x_codes,
                    .scale_rows = 1,
                    .scale_cols = format->group ? format->group : k,
                    .x_scale_span = k};
    if (format->family == NMM_FP8_B128) w.scale_rows = w.scale_cols = w.x_scale_span = 128;
    if (w.kind == CODES_E2M1) w.scale_cols = format->family == NMM_MXFP4 ? 32 : 16;
    if (format->family == NMM_NVFP4) w.plain.row_scales = new_array(NMM_F32, n, 1);
    int64_t groups = (k - 1) / w.scale_cols + 1, levels = 1 << w.bits;
    w.plain.byte_codes = 1;
    w.plain.codes = new_array(NMM_U8, n, k);
    w.plain.scales = new_array(format->scale_dtype, (n - 1) / w.scale_rows + 1, groups);
    if (format->has_zeros) w.plain.zeros = new_array(NMM_U8, n, groups);
    if (w.kind == CODES_TABLE) w.plain.table = new_array(NMM_F32, 1, levels);
    if (w.kind == CODES_PAIRS) w.plain.table = new_array(NMM_F32, levels * levels, 2);
    if (format->has_perm) w.plain.perm = new_array(NMM_I32, 1, k);
    if (format->has_smoothing) w.plain.smoothing = new_array(NMM_F32, 1, k);
    if (format->has_x_scale) w.plain.x_scale = new_array(NMM_F32, 1, 1);
    return w;
}

bool ref_is_integer(const ref_weight *w) {
    return w->kind == CODES_UNIFORM && w->x_codes && !w->format.group;
}

static int zero_point(const ref_weight *w, int64_t row, int64_t col) {
    if (!w->format.has_zeros) return 1 << (w->bits - 1);
    return *element_address(&w->plain.zeros, row, col / w->scale_cols);
}

static float e2m1_value(int code) {
    int exponent = code / 2 % 4;
    float magnitude = ldexpf((float)(code % 2 + (exponent ? 2 : 0)), exponent ? exponent - 2 : -1);
    return code < 8 ? magnitude : -magnitude;
}

/* A tie goes to the even code. */
static uint8_t nearest_e2m1(float ratio) {
    int code = 0;
    while (code < 7) {
        float middle = (e2m1_value(code) + e2m1_value(code + 1)) / 2;
        if (fabsf(ratio) < middle || (fabsf(ratio) == middle && code % 2 == 0)) break;
        code++;
    }
    return (uint8_t)(signbit(ratio) ? code + 8 : code);
}

void ref_code_values(const ref_weight *w, int64_t row, float *values) {
    const uint8_t *codes = element_address(&w->plain.codes, row, 0);
    const float *table = w->plain.table.data;
    int64_t k = w->format.k;
    for (int64_t col = 0; col < k; col++) {
        switch (w->kind) {
        case CODES_UNIFORM: values[col] = (float)(codes[col] - zero_point(w, row, col)); break;
        case CODES_E4M3: values[col] = decode_narrow(codes[col], NMM_E4M3); break;
        case CODES_E2M1: values[col] = e2m1_value(codes[col]); break;
        case CODES_TABLE: values[col] = table[codes[col]]; break;
        case CODES_PAIRS: {
            int64_t even = col - col % 2;
            int64_t pair = (codes[even] << w->bits) + (even + 1 < k ? codes[even + 1] : 0);
            values[col] = table[2 * pair + col % 2];
        }
        }
    }
}

float ref_scale_at(const ref_weight *w, int64_t band, int64_t group) {
    float stored = get_element(&w->plain.scales, band, group);
    if (w->format.family == NMM_MXFP4) return ldexpf(1, (int)stored - 127);
    return w->format.family == NMM_NVFP4 ? decode_narrow((uint32_t)stored, NMM_E4M3) : stored;
}

void ref_set_scale(const ref_weight *w, int64_t band, int64_t group, float scale) {
    if (w->format.family == NMM_MXFP4) scale = (float)ilogbf(fmaxf(scale, 0x1p-127F)) + 127;
    if (w->format.family == NMM_NVFP4) scale = (float)encode_narrow(scale, NMM_E4M3);
    set_element(&w->plain.scales, band, group, scale);
}

float ref_scale(const ref_weight *w, int64_t row, int64_t col) {
    return ref_scale_at(w, row / w->scale_rows, col / w->scale_cols);
}

float ref_row_scale(const ref_weight *w, int64_t row) {
    return w->plain.row_scales.data ? get_element(&w->plain.row_scales, row, 0) : 1;
}

static float ratio_of(float value, float scale) { return scale == 0 ? 0 : value / scale; }

static float clamp_code(const ref_weight *w, float code) {
    return fminf(fmaxf(code, 0), (float)((1 << w->bits) - 1));
}

/* The magnitude that a group's largest is mapped to. */
static float largest_value(const ref_weight *w) {
    if (w->kind == CODES_UNIFORM) return (float)(1 << (w->bits - 1)) - 0.5F;
    if (w->kind == CODES_E4M3) return 448;
    const nmm_array *table = &w->plain.table;
    float largest = 0;
    for (int64_t i = 0; i < table->rows * table->cols; i++)
        largest = fmaxf(largest, fabsf(((const float *)table->data)[i]));
    return largest;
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
            codes[col] = (uint8_t)clamp_code(w, rintf(ratio) + (float)zero_point(w, row, col));
        else if (w->kind == CODES_E4M3) codes[col] = (uint8_t)encode_narrow(ratio, NMM_E4M3);
        else if (w->kind == CODES_E2M1) codes[col] = nearest_e2m1(ratio);
        else if (w->kind == CODES_TABLE) codes[col] = nearest_entry(w, ratio);
        else if (col % 2 == 0)
            nearest_pair(w, values + col, scale, col + 1 == w->format.k, codes + col);
    }
}

void ref_quantize(const ref_weight *w, const nmm_array *dense) {
    int64_t n = w->format.n, k = w->format.k;
    float *values = temporary((size_t)(n * k), sizeof *values);
    for (int64_t row = 0; row < n; row++)
        ref_change_basis(w, ROW_OF_W, dense, row, values + row * k);
    for (int64_t row = 0; row < w->plain.row_scales.rows; row++)
        choose_row_scale(w, values + row * k, row);
    for (int64_t band = 0; band < w->plain.scales.rows; band++)
        for (int64_t group = 0; group < w->plain.scales.cols; group++)
            choose_scale(w, values, band, group);
    for (int64_t row = 0; row < n; row++) choose_codes(w, values + row * k, row);
}

void ref_dequantize(const ref_weight *w, const nmm_array *dense) {
    int64_t k = w->format.k;
    const int32_t *perm = w->plain.perm.data;
    float *values = temporary((size_t)k, sizeof *values);
    for (int64_t row = 0; row < w->format.n; row++) {
        ref_code_values(w, row, values);
        for (int64_t col = 0; col < k; col++)
            values[col] = values[col] * ref_scale(w, row, col) * ref_row_scale(w, row);
        ref_rotate(values, k, w->format.hadamard);
        for (int64_t col = 0; col < k && w->format.has_smoothing; col++)
            values[col] *= get_element(&w->plain.smoothing, 0, col);
        for (int64_t col = 0; col < k; col++)
            set_element(dense, row, perm ? perm[col] : col, values[col]);
    }
}

nmm_array ref_bit_stream(const ref_weight *w) {
    nmm_array stream = new_array(NMM_U8, w->format.n, (w->format.k * w->bits + 7) / 8);
    for (int64_t row = 0; row < stream.rows; row++) {
        const uint8_t *codes = element_address(&w->plain.codes, row, 0);
        uint8_t *bytes = element_address(&stream, row, 0);
        for (int64_t bit = 0; bit < w->format.k * w->bits; bit++)
            bytes[bit / 8] |= (uint8_t)((codes[bit / w->bits] >> bit % w->bits & 1) << bit % 8);
    }
    return stream;
}
