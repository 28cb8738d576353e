/* What a kernel is chosen and compiled for. */
#ifndef NMM_CORE_PROBLEM_H
#define NMM_CORE_PROBLEM_H

#include "core/operation.h"
#include "format/format.h"

/* A checked problem, at one M. A kernel that is compiled for it serves every other M too. */
typedef struct problem {
    nmm_format format;
    layout layout;
    nmm_dtype x_dtype, y_dtype;
    operation operation;
    bool aligned_x; /* NMM_ALIGNED_X */
    int64_t m, y_cols;
} problem;

/* All but the layout and y_cols, which follow from the rest. It checks nothing. */
static inline problem state_problem(const nmm_format *format, nmm_dtype x_dtype, nmm_dtype y_dtype,
                                    uint32_t flags, int64_t m) {
    return (problem){.format = *format,
                     .x_dtype = x_dtype,
                     .y_dtype = y_dtype,
                     .operation = {flags & ~(uint32_t)NMM_ALIGNED_X},
                     .aligned_x = flags & NMM_ALIGNED_X,
                     .m = m};
}

/* What X is quantized to, by the format or by these flags; none if it is not. */
nmm_dtype x_codes_under(const nmm_format *format, uint32_t flags);

/* Whether all its configs must add in one order. Sums of integers are the same in any. */
static inline bool has_fixed_order(const problem *p) {
    const layout *l = &p->layout;
    bool exact = l->by_quantize_x ? l->x_codes == NMM_I8
                                  : l->x_codes && l->values == VALUES_UNIFORM && !l->group;
    return operation_has(p->operation, NMM_BATCH_INVARIANT) && !exact;
}

/* What a config is chosen for. A stack's routing is unknown, so this takes it to be random. */
typedef struct workload {
    int64_t weights; /* that get any rows */
    int64_t m;       /* the rows of each; few get more */
    double mean_m, spread;
} workload;

workload workload_of(const problem *p);

/* Whether one's kernels serve the other. M does not count. */
bool problems_equal(const problem *a, const problem *b);
/* Names all that sways the choice of a config, with the bucket of M. */
void append_problem(text *t, const problem *p);

/* The largest M of the bucket that holds `m`. All of a bucket shares one choice. */
int64_t m_bucket(int64_t m);

#endif
