/* Rounding that makes up for each error in the columns after it, as GPTQ does. */
#include <inttypes.h>

#include "core/check.h"
#include "core/context.h"
#include "weights/weight_parts.h"

static nmm_status check_adjacent(const char *name, const view *v) {
    if (v->col_stride == 1) return NMM_OK;
    return REFUSE("%s: the stride is %" PRId64 "; its columns must be adjacent", name,
                  v->col_stride);
}

nmm_status nmm_round_columns(nmm_context *context, const nmm_weight *weight,
                             const nmm_rounding *rounding, void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(rounding);
    CHECK_RESERVED("rounding", rounding);
    layout l;
    TRY(check_weight(context, "weight", weight, &l));
    TRY(check_quantizer(&weight->format, &l));
    int64_t count = rounding->targets.cols;
    if (count < 1 || count > l.k)
        return REFUSE("targets: it has %" PRId64 " columns; it must have from 1 to K", count);
    weight_job job = whole_weight_job(TASK_ROUND_COLUMNS, &l, weight->data);
    view columns, packed = packed_view(weight->data, &l);
    const uint32_t f32 = DTYPE_SET(NMM_F32);
    const struct {
        const nmm_array *given;
        array_rule rule;
        view *checked;
    } arrays[] = {
        {&rounding->columns, {"columns", DTYPE_SET(NMM_I32), 1, count, .vector = true}, &columns},
        {&rounding->feedback, {"feedback", f32, count, count}, &job.feedback},
        {&rounding->targets, {"targets", f32, l.n, count, .output = true}, &job.dense},
        {&rounding->errors, {"errors", f32, l.n, count, .output = true}, &job.errors},
        {&rounding->codes, {"codes", DTYPE_SET(NMM_U8), l.n, count, .output = true}, &job.codes}};
    for (int i = 0; i < COUNT_OF(arrays); i++) {
        const char *name = arrays[i].rule.name;
        TRY(check_array(context, arrays[i].given, arrays[i].rule, arrays[i].checked));
        TRY(check_adjacent(name, arrays[i].checked));
        if (!arrays[i].rule.output) continue;
        TRY(check_apart(name, arrays[i].checked, "weight", &packed));
        for (int j = 0; j < i; j++)
            TRY(check_apart(name, arrays[i].checked, arrays[j].rule.name, arrays[j].checked));
    }
    job.columns = (const int32_t *)columns.data;
    job.table = (const float *)(job.packed + l.table_at);
    return context->backend->run_weight_job(context, &job, stream);
}
