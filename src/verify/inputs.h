/* Random operands on the host, in temporary memory. */
#ifndef NMM_VERIFY_INPUTS_H
#define NMM_VERIFY_INPUTS_H

#include "base/random.h"
#include "support/temporary.h"
#include "verify/expectation.h"

typedef enum value_style {
    ANY_VALUES,
    SMALL_INTEGERS, /* with powers of two as scales */
    IDENTITY_X,     /* with scales and tables that fp16 and bf16 both hold */
    FAR_RANGES,     /* any values, which spread_ranges() then moves */
    UNEVEN_SCALES   /* any values, which vary_group_scales() then moves */
} value_style;

/* Whether the library brings the table, so that callers do not. */
bool has_fixed_table(const nmm_format *format);
/* The members that nmm_pack takes. */
nmm_plain callers_plain(const ref_weight *w);

nmm_array random_floats(generator *g, nmm_dtype dtype, int64_t rows, int64_t cols,
                        value_style style);
ref_weight random_weight(generator *g, const nmm_format *format, value_style style);
/* Gives each row of W a size of its own, from tiny to huge, and a caller's table one too. Products
 * stay inside the range of `y_dtype`. */
void spread_ranges(generator *g, const ref_weight *w, nmm_dtype y_dtype);
/* Makes some of a row's scales a thousand times smaller, some negative, and some zero. */
void vary_group_scales(generator *g, const ref_weight *w);
/* With no operand yet. */
ref_product new_product(const ref_weight *w, const problem *checked, bool on_gpu);
/* Sets p->x. For codes it sets their scales too, in the dtype that it already has, or in fp32. */
void random_x(generator *g, ref_product *p, nmm_dtype dtype, int64_t rows, value_style style);
/* X, each operand that the problem needs but a stack's ends, and each optional one that has a dtype
 * in `dtypes`. */
void random_operands(generator *g, ref_product *p, const problem *checked, int64_t rows,
                     const nmm_dtype dtypes[ROLES], value_style style);

#endif
