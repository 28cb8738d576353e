#include "core/problem.h"

#include <inttypes.h>
#include <math.h>

nmm_dtype x_codes_under(const nmm_format *format, uint32_t flags) {
    if (flags & QUANTIZE_X_FLAGS) return flags & NMM_QUANTIZE_X_INT8 ? NMM_I8 : NMM_E4M3;
    return family_of(format->family)->x_codes;
}

workload workload_of(const problem *p) {
    double experts = p->layout.experts, m = (double)p->m;
    if (experts <= 1 || m < 1) return (workload){1, p->m, m, 0};
    double busy = experts * (1 - pow(1 - 1 / experts, m)), mean = m / busy;
    int64_t two_deviations_more = (int64_t)ceil(mean + 2 * sqrt(mean));
    return (workload){larger(llround(busy), 1), smaller(two_deviations_more, p->m), mean,
                      sqrt(mean)};
}

bool problems_equal(const problem *a, const problem *b) {
    return a->x_dtype == b->x_dtype && a->y_dtype == b->y_dtype && a->aligned_x == b->aligned_x &&
           !operations_apart(a->operation, b->operation) && formats_equal(&a->format, &b->format);
}

void append_problem(text *t, const problem *p) {
    char scheme[NMM_NAME_BYTES];
    format_name(&p->format, scheme);
    append(t, "%s %" PRId64 "x%" PRId64 "x%" PRId64 ", x %s, y %s, scales %s%s", scheme,
           m_bucket(p->m), p->format.n, p->format.k, dtype_name(p->x_dtype), dtype_name(p->y_dtype),
           dtype_name(p->format.scale_dtype), p->format.has_perm ? ", permuted" : "");
    if (p->layout.experts) append(t, ", %d experts", p->layout.experts);
    append_operation(t, p->operation);
}

/* Powers of two up to 32, then multiples of 16, and from 64 on four to each doubling. */
int64_t m_bucket(int64_t m) {
    int64_t power = m > 1 ? (int64_t)1 << (64 - __builtin_clzll((uint64_t)m - 1)) : 1;
    int64_t step = larger(power / 8, 16);
    return power <= 32 ? power : (m + step - 1) & -step;
}
