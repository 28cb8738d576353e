#include "verify/factors.h"

#include <math.h>

#include "support/temporary.h"

nmm_dtype multiplied_type(const ref_product *p) {
    if (!p->on_gpu || p->weight->x_codes) return NMM_F32;
    return p->x.dtype == NMM_F32 ? NMM_BF16 : p->x.dtype;
}

factor x_factor(const ref_product *p, int64_t row, float *values) {
    const ref_weight *w = p->weight;
    int64_t k = w->format.k, span = w->x_scale_span;
    float *scales = temporary((size_t)(k / span + 1), sizeof *scales);
    if (is_floating(p->x.dtype)) {
        ref_change_basis(w, ROW_OF_X, &p->x, row, values);
        if (w->x_codes) ref_quantize_activations(w, values, scales);
    } else {
        for (int64_t col = 0; col < k; col++) values[col] = get_element(&p->x, row, col);
        for (int64_t i = 0; i * span < k; i++)
            scales[i] = get_element(&p->by_role[NMM_X_SCALES], row, i);
    }
    factor f = {temporary((size_t)k, sizeof(double)), scales[0]};
    for (int64_t col = 0; col < k; col++) {
        if (!w->x_codes) f.values[col] = nearest_in(multiplied_type(p), values[col]);
        else f.values[col] = values[col] * (ref_is_integer(w) ? 1.0 : scales[col / span]);
    }
    return f;
}

/* The most that a group's codes could give. A GPU measures them from the middle one. */
static double reach(const ref_weight *w, int64_t row, int64_t col) {
    double scale = (double)ref_scale(w, row, col) * ref_row_scale(w, row);
    if (!w->has_offsets) return fabs(scale) * ref_largest_value(w, row, col);
    double middle = ldexp(scale, w->bits - 1);
    return fabs(middle) + fabs(middle - ref_offset(w, row, col));
}

static bool rounds_table(const ref_product *p) {
    return !p->on_gpu && p->weight->x_codes == NMM_I8 && p->weight->kind == CODES_TABLE;
}

/* Under quantize_x, a GPU rounds to 8 bits by way of fp16, and a CPU rounds a table to 7 bits. */
static double second_rounding(const ref_product *p, double weight, double of_group, double of_row) {
    const ref_weight *w = p->weight;
    if (!p->on_gpu) return rounds_table(p) ? of_group / 126 : 0;
    if (w->x_codes == NMM_I8) return 0.75 * of_row / 127;
    return fabs(weight) / 16 + of_group * 0x1p-9 + of_row * 0x1p-18;
}

static void find_slack(const ref_product *p, int64_t row, double rescaled, factor *f) {
    const ref_weight *w = p->weight;
    int64_t k = w->format.k;
    double of_row = 0, of_group = 0;
    /* Every use of a code under one scale has the same error. */
    f->is_biased = rounds_table(p) || (p->on_gpu && w->by_quantize_x);
    for (int64_t col = 0; col < k; col += w->scale_cols)
        of_row = fmax(of_row, rescaled * reach(w, row, col));
    for (int64_t col = 0; col < k; col++) {
        if (col % w->scale_cols == 0) of_group = rescaled * reach(w, row, col);
        f->slack[col] = w->by_quantize_x ? second_rounding(p, f->values[col], of_group, of_row) : 0;
        /* A product with the scale and the offset are rounded before they cancel. */
        if (w->has_offsets)
            f->slack[col] += of_group * (unit_roundoff(multiplied_type(p)) + 0x1p-20);
        if (f->is_biased) f->slack[col] = copysign(f->slack[col], ref_scale(w, row, col));
    }
}

void read_w_factor(const ref_product *p, int64_t row, float *values, factor *f) {
    const ref_weight *w = p->weight;
    const nmm_array *row_scales = &p->by_role[NMM_ROW_SCALES];
    ref_code_values(w, row, values);
    for (int64_t start = 0; start < w->format.k; start += w->scale_cols) {
        f->scale = row_scales->data ? get_element(row_scales, 0, row) : ref_scale(w, row, start);
        double scale = ref_is_integer(w) ? 1.0 : (double)f->scale * ref_row_scale(w, row);
        double offset = ref_offset(w, row, start);
        for (int64_t col = start; col < start + w->scale_cols && col < w->format.k; col++)
            f->values[col] = values[col] * scale - offset;
    }
    double rescaled = row_scales->data ? fabs((double)f->scale / ref_scale(w, row, 0)) : 1;
    if (f->slack) find_slack(p, row, rescaled, f);
}
