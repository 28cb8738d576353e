#include "weights/values.h"

#include <inttypes.h>
#include <stdio.h>

#include "core/check.h"
#include "core/context.h"
#include "portable/team.h"

#define SIGN_CLEARED 0x7FFFFFFFU

/* The place of an element; `row` is -1 for none. */
typedef struct element {
    int64_t row, col;
} element;

/* With infinities and NaN. */
static bit_range magnitudes_from(float least) {
    return (bit_range){SIGN_CLEARED, float_bits(least), SIGN_CLEARED};
}

/* Runs a job that looks for a fault in a matrix of `cols` columns. */
static nmm_status run_search(scratch *s, weight_job job, int64_t cols, element *found) {
    uint64_t index = NO_FAULT;
    view word;
    TRY(scratch_view(s, NMM_U8, 1, sizeof index, &word));
    TRY(s->context->backend->fill(s->context, word.data, 0xFF, sizeof index, s->stream));
    job.fault = (uint64_t *)word.data;
    TRY(run_job(s, &job));
    TRY(fetch_view(s->context, &index, &word, s->stream));
    *found = index == NO_FAULT ? (element){-1, -1}
                               : (element){(int64_t)index / cols, (int64_t)index % cols};
    return NMM_OK;
}

static nmm_status find_first(scratch *s, const view *v, bit_range wanted, element *found) {
    weight_job job = {.task = TASK_FIND_FAULT, .dense = *v, .faulty = wanted, .team = 1};
    return run_search(s, job, v->cols, found);
}

nmm_status check_sparse(scratch *s, weight_job job) {
    element e;
    job.task = TASK_FIND_CROWDED_QUAD;
    TRY(run_search(s, job, job.layout.k, &e));
    if (e.row < 0) return NMM_OK;
    return REFUSE("codes: element [%" PRId64 ", %" PRId64 "] is the third of its four whose value "
                  "is not zero; -s24 allows two",
                  e.row, e.col);
}

static nmm_status refuse_any(scratch *s, const char *name, const view *v, bit_range faulty,
                             const char *rule) {
    element e;
    TRY(find_first(s, v, faulty, &e));
    if (e.row < 0) return NMM_OK;
    octet_bytes raw;
    size_t size = (size_t)dtype_bits(v->dtype) / 8;
    TRY(nmm_copy(s->context, &raw, view_address(v, e.row, e.col), size, s->stream));
    double value = dtype_is_float(v->dtype) ? (double)load_float(&raw, v->dtype, 0)
                                            : (double)*(const uint8_t *)&raw;
    return REFUSE("%s: element [%" PRId64 ", %" PRId64 "] is %g; %s", name, e.row, e.col, value,
                  rule);
}

nmm_status check_bytes_below(scratch *s, const char *name, const view *v, int mask, int limit,
                             const char *rule) {
    return refuse_any(s, name, v, (bit_range){(uint32_t)mask, (uint32_t)limit, UINT8_MAX}, rule);
}

nmm_status check_finite(scratch *s, const char *name, const view *v) {
    return refuse_any(s, name, v, magnitudes_from(INFINITY), "every element must be finite");
}

static float scale_limit(const layout *l) {
    if (!l->group || l->values != VALUES_UNIFORM || l->has_zeros) return INFINITY;
    /* Sums of codes, of up to 2^14 a column, meet the scales before they meet X's. */
    if (l->x_codes) return 0x1p113F / (float)l->k;
    return 0x1p121F; /* what undoes the bf16 decoder's lift is 2^6 times as large */
}

nmm_status check_scales(scratch *s, const layout *l, const char *name, const view *scales) {
    if (l->scale_dtype == DTYPE_E4M3)
        return check_bytes_below(s, name, scales, 0xFF, 0x7F, "that is negative or NaN in e4m3");
    if (l->scale_dtype == DTYPE_E8M0)
        return check_bytes_below(s, name, scales, 0xFF, 0xFF, "that is NaN in e8m0");
    float limit = scale_limit(l);
    if (!is_finite(limit)) return check_finite(s, name, scales);
    char rule[128];
    (void)snprintf(rule, sizeof rule,
                   "every scale of this format must be finite, and under %.2g in magnitude",
                   (double)limit);
    return refuse_any(s, name, scales, magnitudes_from(limit), rule);
}

static nmm_status refuse_scale(element e, const char *size, int dtype) {
    return REFUSE("dense: scale [%" PRId64 ", %" PRId64 "] of these weights is too %s for the "
                  "scale dtype, %s%s",
                  e.row, e.col, size, dtype_name(dtype),
                  dtype == DTYPE_F32 ? "" : "; use fp32 scales");
}

/* A scale that was rounded up to one or two subnormal steps may be far too large for its group.
 * That loses nothing if the dense dtype is as coarse, and nothing that counts beside normal scales,
 * unless a table makes even one step large. */
static nmm_status check_small_scales(scratch *s, const quantizer *q, const view *scales) {
    float step = least_in_dtype(scales->dtype);
    float least_normal = scales->dtype == DTYPE_F16 ? 0x1p-14F : 0x1p-126F;
    float coarsest = step * greater(q->trailer.table_magnitude, 1);
    if (coarsest <= least_in_dtype(q->dense.dtype)) return NMM_OK;
    element e = {-1, -1};
    if (coarsest <= least_normal) TRY(find_first(s, scales, magnitudes_from(least_normal), &e));
    if (e.row >= 0) return NMM_OK;
    TRY(find_first(s, scales, (bit_range){SIGN_CLEARED, 1, max_u32(float_bits(2 * step), 1)}, &e));
    return e.row < 0 ? NMM_OK : refuse_scale(e, "small", scales->dtype);
}

nmm_status check_chosen_scales(scratch *s, const layout *l, const quantizer *q,
                               const view *scales) {
    element e;
    if (has_byte_scales(l)) { /* which hold any finite weights */
        TRY(find_first(s, scales, (bit_range){UINT8_MAX, UINT8_MAX, UINT8_MAX}, &e));
        if (e.row < 0) return NMM_OK;
        TRY(check_finite(s, "dense", &q->dense));
        return REFUSE("dense: row %" PRId64 " is not finite once it is rotated", e.row);
    }
    TRY(find_first(s, scales, magnitudes_from(scale_limit(l)), &e));
    if (e.row < 0) return check_small_scales(s, q, scales);
    TRY(check_finite(s, "dense", &q->dense));
    TRY(find_first(s, scales, magnitudes_from(INFINITY), &e));
    if (e.row >= 0) return refuse_scale(e, "large", scales->dtype);
    return check_scales(s, l, "dense: of its scales", scales);
}
