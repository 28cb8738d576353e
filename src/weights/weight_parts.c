#include "weights/weight_parts.h"

#include <inttypes.h>

#include "core/check.h"
#include "core/context.h"
#include "format/format.h"

nmm_status check_member(nmm_context *context, const char *name, const nmm_array *given,
                        const nmm_array *shape, bool output, view *v) {
    *v = (view){0};
    if (!shape->dtype && given->data)
        return REFUSE("%s: it was given, but the weight's format has none", name);
    if (!shape->dtype || (output && !given->data)) return NMM_OK;
    array_rule rule = {name,
                       DTYPE_SET(shape->dtype),
                       shape->rows,
                       shape->cols,
                       .vector = shape->rows == 1 || shape->cols == 1,
                       .output = output};
    return check_array(context, given, rule, v);
}

static nmm_status fetch_member(scratch *s, const char *name, const nmm_array *given,
                               const nmm_array *shape, void *host) {
    view v;
    TRY(check_member(s->context, name, given, shape, false, &v));
    return v.data ? fetch_view(s->context, host, &v, s->stream) : NMM_OK;
}

static nmm_status check_table(const layout *l, trailer *t) {
    for (int i = 0; i < l->table_floats; i++) {
        if (!(fabsf(t->table[i]) <= largest_in_dtype(DTYPE_F16)))
            return REFUSE("table: value %d is %g; each must be finite, and at most 65504 in "
                          "magnitude",
                          i, (double)t->table[i]);
        t->table_magnitude = greater(fabsf(t->table[i]), t->table_magnitude);
    }
    return NMM_OK;
}

static nmm_status check_perm(scratch *s, const int32_t *perm, int64_t k) {
    void *memory;
    TRY(scratch_host(s, (size_t)k, &memory));
    uint8_t *seen = memory;
    for (int64_t j = 0; j < k; j++) {
        if (perm[j] < 0 || perm[j] >= k || seen[perm[j]]++)
            return REFUSE("perm: element %" PRId64 " is %d; each column from 0 to %" PRId64
                          " must occur once",
                          j, perm[j], k - 1);
    }
    return NMM_OK;
}

/* No factor can make an X overflow. Its scale is found afterwards, so only their ratios count. */
static nmm_status check_smoothing(const float *factors, int64_t k) {
    for (int64_t j = 0; j < k; j++) {
        if (!(factors[j] >= 0x1p-16F && factors[j] <= 1))
            return REFUSE("smoothing: element %" PRId64 " is %g; it must be from 2^-16 to 1", j,
                          (double)factors[j]);
    }
    return NMM_OK;
}

nmm_status read_trailer(scratch *s, const nmm_format *format, const layout *l,
                        const nmm_plain *given, trailer *t) {
    void *memory;
    *t = (trailer){.size = (size_t)(l->bytes - l->table_at)};
    TRY(scratch_host(s, t->size, &memory));
    t->bytes = memory;
    t->table = memory;
    float *x_scale = (float *)(t->bytes + (l->x_scale_at - l->table_at));
    void *by_column = t->bytes + (l->by_column_at - l->table_at);
    if (format->has_perm) t->perm = by_column;
    if (format->has_smoothing) t->smoothing = by_column;

    nmm_plain shapes = plain_shapes(format, l);
    TRY(fetch_member(s, "table", &given->table, &shapes.table, t->table));
    TRY(fetch_member(s, "x_scale", &given->x_scale, &shapes.x_scale, x_scale));
    TRY(fetch_member(s, "perm", &given->perm, &shapes.perm, t->perm));
    TRY(fetch_member(s, "smoothing", &given->smoothing, &shapes.smoothing, t->smoothing));
    const float *built_in = family_of(format->family)->table;
    if (built_in) memcpy(t->table, built_in, (size_t)l->table_floats * sizeof(float));
    TRY(check_table(l, t));
    if (format->has_x_scale && !(is_finite(*x_scale) && *x_scale > 0))
        return REFUSE("x_scale: it is %g; it must be finite and above zero", (double)*x_scale);
    if (t->smoothing) return check_smoothing(t->smoothing, l->k);
    return t->perm ? check_perm(s, t->perm, l->k) : NMM_OK;
}

nmm_status check_quantizer(const nmm_format *format, const layout *l) {
    if (has_quantizer(l)) return NMM_OK;
    return REFUSE("scheme: %s holds GGUF's codes, and has no quantizer; w4a16-g32-zp is like it",
                  family_of(format->family)->name);
}

weight_job whole_weight_job(weight_task task, const layout *l, void *packed) {
    return (weight_job){.task = task, .layout = *l, .packed = packed, .rows = l->n, .team = 1};
}

nmm_status run_job(const scratch *s, const weight_job *job) {
    return s->context->backend->run_weight_job(s->context, job, s->stream);
}

nmm_status borrow_scales(scratch *s, weight_job *job) {
    const layout *l = &job->layout;
    if (has_two_scales(l)) TRY(scratch_view(s, NMM_F32, l->n, 1, &job->row_scales));
    if (l->super_scales)
        TRY(scratch_view(s, NMM_F16, l->n, l->col_blocks * l->super_scales, &job->super_scales));
    int dtype = has_byte_scales(l) ? NMM_U8 : l->scale_dtype;
    TRY(scratch_view(s, dtype, ceil_div(l->n, l->scale_rows), l->groups, &job->scales));
    if (l->has_offsets) return scratch_view(s, dtype, l->n, l->groups, &job->zeros);
    return l->has_zeros ? scratch_view(s, NMM_U8, l->n, l->groups, &job->zeros) : NMM_OK;
}
