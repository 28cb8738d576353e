/* The first step of a call: every operand is checked here, once, for all back ends. */
#ifndef NMM_CORE_CHECK_H
#define NMM_CORE_CHECK_H

#include "base/arguments.h"
#include "core/backend.h"

#define MAX_M ((int64_t)1 << 30)
#define MAX_OUTPUTS ((int64_t)1 << 39) /* M * N, so that tiles can be counted in 32 bits */
#define MAX_LISTED_OPERANDS 256        /* a count beyond it was never set */

/* What an array must be. */
typedef struct array_rule {
    const char *name;
    uint32_t dtypes; /* a DTYPE_SET */
    int64_t rows, cols;
    bool vector; /* it may be given as a row or as a column */
    bool output;
} array_rule;

nmm_status check_array(nmm_context *context, const nmm_array *array, array_rule rule, view *v);
/* Refuses an output whose memory meets another operand's. Either may be absent. */
nmm_status check_apart(const char *output_name, const view *output, const char *other_name,
                       const view *other);
/* Contiguous rows of `dtype` at `data`. */
view dense_view(const void *data, int dtype, int64_t rows, int64_t cols);
/* Of an array that needs no check. */
static inline view view_of(const nmm_array *a) {
    return (view){a->data,
                  a->rows,
                  a->cols,
                  a->row_stride ? a->row_stride : a->cols,
                  a->col_stride ? a->col_stride : 1,
                  (int)a->dtype};
}

/* Memory for a weight or a workspace. */
nmm_status check_bytes(nmm_context *context, const char *name, const void *data, size_t bytes,
                       size_t needed);
nmm_status check_weight(nmm_context *context, const char *name, const nmm_weight *weight,
                        layout *l);
view packed_view(const void *packed, const layout *l);
nmm_status check_m(const char *name, int64_t m, int64_t n);
/* The dtypes that X may have as codes. */
uint32_t x_code_dtypes(const layout *l);
nmm_status check_plan_options(const nmm_plan_options *options);
/* Sets p->m to max_m. `options` is not NULL. */
nmm_status check_problem(const nmm_problem *given, const nmm_plan_options *options, problem *p);
/* The flags that a plan needs for the operands that the call lists. */
nmm_status add_operand_flags(const nmm_call *call, uint32_t *flags);
/* Checks all of a call but its workspace. */
nmm_status check_call(nmm_context *context, const problem *p, const nmm_call *call, operands *o);
/* Fills the job, but for its places in the workspace, whose size is not checked. */
nmm_status check_moe_call(nmm_context *context, const nmm_moe_call *call, moe_job *job,
                          gate_terms *terms);
nmm_status check_workspace(nmm_context *context, const problem *p, const nmm_call *call,
                           size_t needed, operands *o);

/* The most bytes, up to 16, on whose multiples the first `cols` columns of every row start and end.
 * 0 if they are no run of whole bytes. */
int row_alignment(const view *v, int64_t cols);
/* Whether rows start on multiples of 16 bytes, and columns are adjacent. */
static inline bool view_is_aligned(const view *v) { return row_alignment(v, 0) == 16; }
bool dense_rows_are_aligned(nmm_dtype dtype, int64_t cols);

#endif
