/* A product with a stack is one product for each expert, on its own rows. */
#include "verify/tester.h"

/* More would only cost time. Neighbours still differ, and each expert has a bias of its own. */
#define DISTINCT_WEIGHTS 3

const ref_weight *random_weights(generator *g, const problem *p, value_style style) {
    int count = (int)larger(p->format.experts, 1);
    ref_weight *weights = temporary((size_t)count, sizeof *weights);
    nmm_format one = p->format;
    one.experts = 0;
    for (int e = 0; e < count; e++) {
        weights[e] =
            e < DISTINCT_WEIGHTS ? random_weight(g, &one, style) : weights[e - DISTINCT_WEIGHTS];
        if (e < DISTINCT_WEIGHTS && style == FAR_RANGES) spread_ranges(g, &weights[e], p->y_dtype);
        if (e < DISTINCT_WEIGHTS && style == UNEVEN_SCALES) vary_group_scales(g, &weights[e]);
        ref_follow_flags(&weights[e], p->operation.flags);
    }
    return weights;
}

nmm_array random_ends(generator *g, int experts, int64_t m) {
    nmm_array made = new_array(NMM_I32, 1, experts);
    int32_t *ends = made.data;
    int64_t end = 0;
    for (int e = 0; e < experts; e++) {
        int64_t kind = random_below(g, 8);
        if (kind > 2) end += random_below(g, 3 * m / experts + 2);
        ends[e] = kind == 0 ? INT32_MIN : (int32_t)(kind == 1 ? end / 2 : end);
    }
    if (random_below(g, 3)) ends[experts - 1] = random_below(g, 2) ? (int32_t)m : INT32_MAX;
    return made;
}

static nmm_array rows_from(nmm_array a, int64_t first) {
    if (a.data) a.data = element_address(&a, first, 0);
    a.rows -= first;
    return a;
}

ref_product product_from_row(const ref_product *whole, int64_t first) {
    ref_product p = *whole;
    p.m -= first;
    p.x = rows_from(p.x, first);
    EACH_ROLE(role)
        if (operand_rules[role].rows == AXIS_M) p.by_role[role] = rows_from(p.by_role[role], first);
    if (!p.experts) return p;
    p.by_role[NMM_ENDS] = new_array(NMM_I32, 1, p.experts);
    const int32_t *old = whole->by_role[NMM_ENDS].data;
    for (int e = 0; e < p.experts; e++)
        ((int32_t *)p.by_role[NMM_ENDS].data)[e] = (int32_t)larger(old[e] - first, 0);
    return p;
}

nmm_status pack_weights(const test_fixture *f, const ref_product *p, nmm_array *packed) {
    nmm_array one;
    TRY(pack_on_host(f, p->weight, &one));
    size_t bytes = (size_t)one.cols;
    *packed = p->experts ? new_array(NMM_U8, 1, p->experts * one.cols) : one;
    for (int e = 0; e < p->experts; e++) {
        uint8_t *own = (uint8_t *)packed->data + e * bytes;
        if (e && e < DISTINCT_WEIGHTS) TRY(pack_on_host(f, &p->weight[e], &one));
        memcpy(own, e < DISTINCT_WEIGHTS ? one.data : own - DISTINCT_WEIGHTS * bytes, bytes);
    }
    return NMM_OK;
}

nmm_status expect_each_expert(const ref_product *p, const nmm_array *y) {
    const int32_t *ends = p->by_role[NMM_ENDS].data;
    int64_t done = 0;
    for (int e = 0; e < p->experts; e++) {
        int64_t end = smaller(ends[e], p->m);
        if (end <= done) continue;
        ref_product own = product_from_row(p, done);
        nmm_array rows = rows_from(*y, done);
        own.weight += e;
        own.experts = 0;
        own.m = rows.rows = end - done;
        own.by_role[NMM_BIAS] = rows_from(p->by_role[NMM_BIAS], e);
        if (expect_reference(&own, &rows) != NMM_OK)
            return WRONG("expert %d, whose rows start at %" PRId64 ": %s", e, done,
                         nmm_last_error());
        done = end;
    }
    if (done == p->m) return NMM_OK;
    nmm_array rest = rows_from(*y, done), zeros = new_array(y->dtype, rest.rows, rest.cols);
    return expect_equal("the rest of y", &rest, &zeros);
}
