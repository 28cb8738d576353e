/* The reference's product on a grid of outputs, and how far a device may stray from it. */
#ifndef NMM_VERIFY_EXPECTATION_H
#define NMM_VERIFY_EXPECTATION_H

#include "core/operands.h"
#include "verify/reference.h"

/* The status of a call that ran, and gave a wrong result. */
#define WRONG_RESULT ((nmm_status)100)
#define WRONG(...) FAIL(WRONG_RESULT, __VA_ARGS__)

/* A product on the host. X and the weight may hold fewer rows than it has, which then repeat. */
typedef struct ref_product {
    const ref_weight *weight; /* the first of `experts`, if they differ */
    int experts;
    nmm_array x, by_role[ROLES];
    int64_t m, n; /* of Y */
    uint32_t gate_flags;
    nmm_dtype y_dtype;
    bool on_gpu, fast_accumulation;
    bool exact; /* the values are such that nothing rounds before the output does */
} ref_product;

typedef struct expectation {
    int64_t row_count, col_count;
    int64_t *rows, *cols;      /* the first, the last, and one from each stretch between */
    double *value, *tolerance; /* [row_count, col_count] */
    float *observed;
    double norm_tolerance; /* of all the errors together */
    double overflow;       /* an infinity stands for any magnitude from this on; 0 if for none */
    bool same_bits;
} expectation;

/* In temporary memory. */
expectation expect_product(const ref_product *p, int64_t most_rows, int64_t most_cols);
/* Takes what the device wrote in e->rows[index] from row `row` of a host array. */
void observe_row(const expectation *e, int64_t index, const nmm_array *y, int64_t row);
nmm_status judge(const expectation *e);

/* Where wrong elements lie. */
typedef struct spread {
    int64_t count, first_row, first_col, last_row, least_col, last_col;
    double first_got, first_expected;
} spread;

/* Elements come in row order. */
void spread_add(spread *s, int64_t row, int64_t col, double got, double expected);
/* WRONG_RESULT if it holds any. */
nmm_status spread_verdict(const spread *s, const char *what, int64_t checked);
/* Compares host arrays of one shape by value. A NaN equals a NaN. */
nmm_status expect_equal(const char *what, const nmm_array *got, const nmm_array *expected);

#endif
