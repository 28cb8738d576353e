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
    [NMM_Q4_1] = {4, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_Q5_1] = {5, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_Q4_K] = {4, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_Q5_K] = {5, CODES_UNIFORM, NMM_DTYPE_NONE},
    [NMM_Q6_K] = {6, CODES_UNIFORM, NMM_DTYPE_NONE},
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
    w.is_gguf = format->family >= NMM_Q4_1 && format->family <= NMM_Q6_K;
    w.has_offsets = w.is_gguf && format->family != NMM_Q6_K;
    if (w.is_gguf) w.scale_cols = w.has_offsets ? 32 : 16;
    if (w.is_gguf && format->family >= NMM_Q4_K)
        w.plain.super_scales = new_array(NMM_F16, n, (k + 127) / 128 * (w.has_offsets ? 2 : 1));
    int64_t groups = (k - 1) / w.scale_cols + 1, levels = 1 << w.bits;
    w.plain.byte_codes = 1;
    w.plain.codes = new_array(NMM_U8, n, k);
    w.plain.scales = new_array(format->scale_dtype, (n - 1) / w.scale_rows + 1, groups);
    if (format->has_zeros) w.plain.zeros = new_array(NMM_U8, n, groups);
    if (w.has_offsets) w.plain.zeros = new_array(format->scale_dtype, n, groups);
    if (w.kind == CODES_TABLE) w.plain.table = new_array(NMM_F32, 1, levels);
    if (w.kind == CODES_PAIRS) w.plain.table = new_array(NMM_F32, levels * levels, 2);
    if (format->has_perm) w.plain.perm = new_array(NMM_I32, 1, k);
    if (format->has_smoothing) w.plain.smoothing = new_array(NMM_F32, 1, k);
    if (format->has_x_scale) w.plain.x_scale = new_array(NMM_F32, 1, 1);
    return w;
}

void ref_follow_flags(ref_weight *w, uint32_t flags) {
    w->by_quantize_x = flags & (NMM_QUANTIZE_X_INT8 | NMM_QUANTIZE_X_FP8);
    if (w->by_quantize_x) w->x_codes = flags & NMM_QUANTIZE_X_INT8 ? NMM_I8 : NMM_E4M3;
}

bool ref_is_integer(const ref_weight *w) {
    return w->kind == CODES_UNIFORM && w->x_codes && !w->format.group && !w->by_quantize_x;
}

int ref_zero_point(const ref_weight *w, int64_t row, int64_t col) {
    if (w->has_offsets) return 0;
    if (!w->format.has_zeros) return 1 << (w->bits - 1);
    return *element_address(&w->plain.zeros, row, col / w->scale_cols);
}

float ref_e2m1_value(int code) {
    int exponent = code / 2 % 4;
    float magnitude = ldexpf((float)(code % 2 + (exponent ? 2 : 0)), exponent ? exponent - 2 : -1);
    return code < 8 ? magnitude : -magnitude;
}

void ref_code_values(const ref_weight *w, int64_t row, float *values) {
    const uint8_t *codes = element_address(&w->plain.codes, row, 0);
    const float *table = w->plain.table.data;
    int64_t k = w->format.k;
    for (int64_t col = 0; col < k; col++) {
        switch (w->kind) {
        case CODES_UNIFORM: values[col] = (float)(codes[col] - ref_zero_point(w, row, col)); break;
        case CODES_E4M3: values[col] = decode_narrow(codes[col], NMM_E4M3); break;
        case CODES_E2M1: values[col] = ref_e2m1_value(codes[col]); break;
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

/* Under super-scales, what is stored is a byte in two's complement. */
static float times_super_scale(const ref_weight *w, int64_t row, int64_t col, int which,
                               float stored) {
    if (!w->plain.super_scales.data) return stored;
    int64_t at = w->has_offsets ? col / 128 * 2 + which : col / 128;
    return (stored < 128 ? stored : stored - 256) * get_element(&w->plain.super_scales, row, at);
}

float ref_scale(const ref_weight *w, int64_t row, int64_t col) {
    float stored = ref_scale_at(w, row / w->scale_rows, col / w->scale_cols);
    return times_super_scale(w, row, col, 0, stored);
}

float ref_offset(const ref_weight *w, int64_t row, int64_t col) {
    if (!w->has_offsets) return 0;
    return times_super_scale(w, row, col, 1, get_element(&w->plain.zeros, row, col / 32));
}

float ref_largest_value(const ref_weight *w, int64_t row, int64_t col) {
    if (w->kind == CODES_UNIFORM) {
        float zero = (float)ref_zero_point(w, row, col);
        return fmaxf(zero, (float)((1 << w->bits) - 1) - zero);
    }
    if (w->kind == CODES_E4M3 || w->kind == CODES_E2M1) return w->kind == CODES_E4M3 ? 448 : 6;
    const nmm_array *table = &w->plain.table;
    float largest = 0;
    for (int64_t i = 0; i < table->rows * table->cols; i++)
        largest = fmaxf(largest, fabsf(((const float *)table->data)[i]));
    return largest;
}

float ref_row_scale(const ref_weight *w, int64_t row) {
    return w->plain.row_scales.data ? get_element(&w->plain.row_scales, row, 0) : 1;
}

void ref_dequantize(const ref_weight *w, const nmm_array *dense) {
    int64_t k = w->format.k;
    const int32_t *perm = w->plain.perm.data;
    float *values = temporary((size_t)k, sizeof *values);
    for (int64_t row = 0; row < w->format.n; row++) {
        ref_code_values(w, row, values);
        for (int64_t col = 0; col < k; col++)
            values[col] = values[col] * ref_scale(w, row, col) * ref_row_scale(w, row) -
                          ref_offset(w, row, col);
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
