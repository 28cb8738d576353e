/* The rows of X and of W, as the reference takes a device to multiply them. */
#ifndef NMM_VERIFY_FACTORS_H
#define NMM_VERIFY_FACTORS_H

#include "verify/expectation.h"

/* One row of X or of W. An integer scheme keeps its scale apart from its values. */
typedef struct factor {
    double *values;
    float scale;
    double *slack;  /* how far a device may move each weight, beyond rounding it; NULL for none */
    bool is_biased; /* those moves need not average to zero; the slack has its scale's sign */
} factor;

/* The type in which a device multiplies floating-point activations. */
nmm_dtype multiplied_type(const ref_product *p);

/* `values` is room for K floats. The first takes temporary memory, and the second fills `f`. */
factor x_factor(const ref_product *p, int64_t row, float *values);
void read_w_factor(const ref_product *p, int64_t row, float *values, factor *f);

#endif
