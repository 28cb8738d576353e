#include "verify/inputs.h"

#include "format/format.h"

bool has_fixed_table(const nmm_format *format) { return family_of(format->family)->table; }

nmm_plain callers_plain(const ref_weight *w) {
    nmm_plain plain = w->plain;
    if (has_fixed_table(&w->format)) plain.table = (nmm_array){0};
    return plain;
}

static float random_value(generator *g, value_style style) {
    if (style == SMALL_INTEGERS) return (float)(random_below(g, 5) - 2);
    float value = random_between(g, -1, 1) + random_between(g, -1, 1);
    /* Keeps a weight that is formed in fp16 clear of the subnormals. */
    if (style == IDENTITY_X) return nearest_in(NMM_BF16, value + copysignf(0.125F, value));
    return value;
}

static float random_scale(generator *g, float typical, value_style style) {
    if (style == SMALL_INTEGERS) return 0.5F * (float)(1 << random_below(g, 3));
    float scale = typical * random_between(g, 0.5F, 2);
    return style == IDENTITY_X ? nearest_in(NMM_BF16, scale) : scale;
}

static void fill_scales(generator *g, const nmm_array *scales, float typical, value_style style) {
    for (int64_t row = 0; row < scales->rows; row++)
        for (int64_t col = 0; col < scales->cols; col++)
            set_element(scales, row, col, random_scale(g, typical, style));
}

nmm_array random_floats(generator *g, nmm_dtype dtype, int64_t rows, int64_t cols,
                        value_style style) {
    nmm_array a = new_array(dtype, rows, cols);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < cols; col++) set_element(&a, row, col, random_value(g, style));
    return a;
}

/* Fills a contiguous array with bytes drawn from a pool, eight to a random number. */
static void fill_bytes(generator *g, const nmm_array *a, const uint8_t pool[256]) {
    size_t count = (size_t)a->rows * elements_bytes(a->dtype, a->row_stride);
    uint8_t *bytes = a->data;
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++, bits >>= 8) {
        if (i % 8 == 0) bits = random_bits(g);
        bytes[i] = pool[bits & 255];
    }
}

static void fill_integers(generator *g, const nmm_array *a, int least, int levels) {
    uint8_t pool[256];
    for (int i = 0; i < 256; i++) pool[i] = (uint8_t)(least + i % levels);
    fill_bytes(g, a, pool);
}

/* `like_quantized` gives the values that a quantizer would; otherwise all codes are as likely. */
static void fill_e4m3(generator *g, const nmm_array *a, value_style style, bool like_quantized) {
    uint8_t pool[256];
    for (int i = 0; i < 256; i++) {
        float value = random_value(g, style) * (style == SMALL_INTEGERS ? 1.0F : 224.0F);
        bool by_value = like_quantized || style == SMALL_INTEGERS || i % 128 == 127;
        pool[i] = (uint8_t)(by_value ? encode_narrow(value, NMM_E4M3) : (uint32_t)i);
    }
    fill_bytes(g, a, pool);
}

static void fill_table(generator *g, const ref_weight *w, value_style style) {
    const float *fixed = family_of(w->format.family)->table;
    float *table = w->plain.table.data;
    for (int64_t i = 0; i < w->plain.table.rows * w->plain.table.cols; i++) {
        float value = random_value(g, style);
        if (style == ANY_VALUES || style == FAR_RANGES) value += copysignf(0x1p-8F, value);
        table[i] = fixed ? fixed[i] : value;
    }
}

static void shuffle(generator *g, int32_t *perm, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t other = random_below(g, i + 1);
        perm[i] = perm[other];
        perm[other] = (int32_t)i;
    }
}

/* The scale that brings the largest code of X to about 1. */
static float typical_x_scale(nmm_dtype x_codes) {
    return x_codes == NMM_E4M3 ? 0x1p-8F : x_codes == NMM_I8 ? 0x1p-7F : 0x1p-3F;
}

/* Bytes of either sign, and some zeros. Small integers keep every weight within bf16's bits. */
static void fill_two_levels(generator *g, const ref_weight *w, float typical, value_style style) {
    bool small = style == SMALL_INTEGERS;
    fill_integers(g, &w->plain.scales, small ? -1 : 0, small ? 3 : 256);
    if (w->has_offsets) fill_integers(g, &w->plain.zeros, small ? -2 : 0, small ? 5 : 256);
    const nmm_array *factors = &w->plain.super_scales;
    for (int64_t row = 0; row < factors->rows; row++)
        for (int64_t col = 0; col < factors->cols; col++) {
            float size = (w->has_offsets && col % 2 ? 1 : typical) / 128;
            set_element(factors, row, col, random_scale(g, size, style));
        }
}

static void zero_two_of_four(generator *g, const ref_weight *w) {
    for (int64_t row = 0; row < w->format.n; row++)
        for (int64_t first = 0; first < w->format.k; first += 4) {
            int64_t one = random_below(g, 4), places[] = {one, (one + 1 + random_below(g, 3)) % 4};
            for (int i = 0; i < 2; i++)
                if (first + places[i] < w->format.k)
                    *element_address(&w->plain.codes, row, first + places[i]) =
                        w->kind == CODES_E4M3 ? 0 : (uint8_t)ref_zero_point(w, row, first);
        }
}

ref_weight random_weight(generator *g, const nmm_format *format, value_style style) {
    ref_weight w = ref_new_weight(format);
    int levels = 1 << w.bits;
    if (w.kind == CODES_E4M3) fill_e4m3(g, &w.plain.codes, style, w.x_codes);
    else fill_integers(g, &w.plain.codes, 0, levels);
    float typical = w.kind == CODES_UNIFORM ? 2 / (float)levels
                    : w.kind == CODES_E4M3  ? 0x1p-4F
                    : w.kind == CODES_E2M1  ? 0.25F
                                            : 1;
    for (int64_t band = 0; band < w.plain.scales.rows; band++)
        for (int64_t group = 0; group < w.plain.scales.cols; group++)
            ref_set_scale(&w, band, group, random_scale(g, typical, style));
    fill_scales(g, &w.plain.row_scales, 1, style);
    if (format->has_zeros) fill_integers(g, &w.plain.zeros, 0, levels);
    if (w.plain.super_scales.data) fill_two_levels(g, &w, typical, style);
    else if (w.has_offsets) fill_scales(g, &w.plain.zeros, 1, style);
    if (format->is_sparse) zero_two_of_four(g, &w);
    if (w.plain.table.data) fill_table(g, &w, style);
    if (format->has_perm) shuffle(g, w.plain.perm.data, format->k);
    for (int64_t col = 0; col < format->k && format->has_smoothing; col++)
        set_element(&w.plain.smoothing, 0, col, (float)(100 + random_below(g, 901)) / 1000);
    if (format->has_x_scale) fill_scales(g, &w.plain.x_scale, typical_x_scale(w.x_codes), style);
    return w;
}

static void multiply_row(const nmm_array *a, int64_t row, int exponent) {
    for (int64_t col = 0; col < a->cols; col++)
        set_element(a, row, col, ldexpf(get_element(a, row, col), exponent));
}

void spread_ranges(generator *g, const ref_weight *w, nmm_dtype y_dtype) {
    const int levels = 6;
    int of_table = 0;
    if (w->plain.table.data && !has_fixed_table(&w->format)) {
        of_table = random_below(g, 2) ? 14 : -22;
        for (int64_t row = 0; row < w->plain.table.rows; row++)
            multiply_row(&w->plain.table, row, of_table);
    }
    bool two_levels = w->plain.super_scales.data;
    bool narrow = two_levels || w->format.scale_dtype == NMM_F16;
    int least = narrow ? -18 : -60, most = narrow ? 14 : 60;
    if (y_dtype == NMM_F16) most = (int)smaller(most, -of_table);
    for (int64_t row = 0; row < w->plain.scales.rows; row++) {
        int exponent = least + (most - least) * (int)random_below(g, levels) / (levels - 1);
        if (two_levels) {
            multiply_row(&w->plain.super_scales, row, exponent);
            continue;
        }
        if (w->has_offsets) multiply_row(&w->plain.zeros, row, exponent);
        bool by_row = w->plain.row_scales.data; /* and then the others go through all of e4m3 */
        if (by_row) multiply_row(&w->plain.row_scales, row, exponent - 10);
        for (int64_t group = 0; group < w->plain.scales.cols; group++) {
            int own = by_row ? 10 - (int)(row + group % 3) % 19 : exponent;
            ref_set_scale(w, row, group, ldexpf(ref_scale_at(w, row, group), own));
        }
    }
}

void vary_group_scales(generator *g, const ref_weight *w) {
    static const float factors[] = {1, 1, -1, 0, 0x1p-10F, -0x1p-10F};
    bool are_bytes = w->format.scale_dtype == NMM_U8; /* FP4's, which have no sign */
    for (int64_t row = 0; row < w->plain.scales.rows && !w->plain.super_scales.data; row++)
        for (int64_t group = 0; group < w->plain.scales.cols; group++) {
            float factor = factors[random_below(g, COUNT_OF(factors))];
            if (are_bytes) factor = fabsf(factor);
            if (factor != 0 || w->plain.scales.cols > 1)
                ref_set_scale(w, row, group, factor * ref_scale_at(w, row, group));
        }
}

ref_product new_product(const ref_weight *w, const problem *checked, bool on_gpu) {
    return (ref_product){.weight = w,
                         .m = checked->m,
                         .n = checked->y_cols,
                         .gate_flags = checked->operation.flags & GATE_FLAGS,
                         .y_dtype = checked->y_dtype,
                         .on_gpu = on_gpu,
                         .fast_accumulation =
                             operation_has(checked->operation, NMM_FAST_ACCUMULATION)};
}

void random_x(generator *g, ref_product *p, nmm_dtype dtype, int64_t rows, value_style style) {
    const ref_weight *w = p->weight;
    int64_t k = w->format.k;
    if (is_floating(dtype) && style != IDENTITY_X) {
        p->x = random_floats(g, dtype, rows, k, style);
        return;
    }
    p->x = new_array(dtype, rows, k);
    if (is_floating(dtype)) {
        for (int64_t row = 0; row < rows; row++) set_element(&p->x, row, row % k, 1);
        return;
    }
    if (dtype == NMM_E4M3) fill_e4m3(g, &p->x, style, true);
    else if (dtype == NMM_I8 && w->x_codes == NMM_I4) fill_integers(g, &p->x, -8, 16);
    else fill_integers(g, &p->x, 0, 256);
    nmm_array *scales = &p->by_role[NMM_X_SCALES];
    *scales =
        new_array(scales->dtype ? scales->dtype : NMM_F32, rows, ceil_div(k, w->x_scale_span));
    fill_scales(g, scales, typical_x_scale(w->x_codes), style);
}

/* Each differs from the weight's own, and keeps its product in range. */
static nmm_array other_row_scales(generator *g, const ref_weight *w) {
    nmm_array scales = new_array(w->format.scale_dtype, 1, w->format.n);
    for (int64_t row = 0; row < scales.cols; row++)
        set_element(&scales, 0, row, ref_scale(w, row, 0) / (random_below(g, 2) ? 2.0F : 4.0F));
    return scales;
}

void random_operands(generator *g, ref_product *p, const problem *checked, int64_t rows,
                     const nmm_dtype dtypes[ROLES], value_style style) {
    p->by_role[NMM_X_SCALES].dtype = dtypes[NMM_X_SCALES];
    random_x(g, p, checked->x_dtype, rows, style);
    EACH_ROLE(role) {
        const operand_rule *rule = &operand_rules[role];
        bool comes = dtypes[role] ? takes_operand(checked, role) : needs_operand(checked, role);
        if (!comes || p->by_role[role].data || role == NMM_ENDS) continue;
        p->by_role[role] = rule->occasion == IF_SCALED_BY_ROWS
                               ? other_row_scales(g, p->weight)
                               : random_floats(g, dtypes[role] ? dtypes[role] : p->y_dtype,
                                               axis_size(rule->rows, checked, rows),
                                               axis_size(rule->cols, checked, rows), style);
    }
}
