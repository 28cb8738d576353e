#include "core/activations.h"

#include "core/check.h"
#include "core/context.h"
#include "format/format.h"

rows_job activation_steps(const nmm_format *format, const layout *l, const uint8_t *packed) {
    return (rows_job){
        .gather = format->has_perm ? (const int32_t *)(packed + l->by_column_at) : NULL,
        .first_factors = format->has_smoothing ? (const float *)(packed + l->by_column_at) : NULL,
        .fixed_scale = format->has_x_scale ? (const float *)(packed + l->x_scale_at) : NULL,
        .hadamard = format->hadamard,
        .x_codes = l->x_codes,
    };
}

nmm_status nmm_quantize_activations(nmm_context *context, const nmm_weight *weight,
                                    const nmm_array *x, const nmm_array *codes,
                                    const nmm_array *scales, void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(x);
    layout l;
    TRY(check_weight(context, "weight", weight, &l));
    if (!l.x_codes)
        return REFUSE("weight: %s keeps its activations in floating point",
                      family_of(weight->format.family)->name);
    int64_t m = x->rows, cols = x_scale_cols(&l);
    TRY(check_m("x", m, 1));
    rows_job job = activation_steps(&weight->format, &l, weight->data);
    array_rule x_rule = {"x", FLOAT_DTYPES, .rows = m, .cols = l.k};
    array_rule codes_rule = {"codes", x_code_dtypes(&l), m, l.k, .output = true};
    array_rule scales_rule = {"scales", DTYPE_SET(NMM_F32), m, cols, cols == 1, .output = true};
    TRY(check_array(context, x, x_rule, &job.from));
    TRY(check_array(context, codes, codes_rule, &job.to));
    TRY(check_array(context, scales, scales_rule, &job.scales));
    view packed = packed_view(weight->data, &l);
    TRY(check_apart("codes", &job.to, "x", &job.from));
    TRY(check_apart("codes", &job.to, "weight", &packed));
    TRY(check_apart("scales", &job.scales, "x", &job.from));
    TRY(check_apart("scales", &job.scales, "weight", &packed));
    TRY(check_apart("scales", &job.scales, "codes", &job.to));
    return m ? context->backend->run_rows_job(context, &job, stream) : NMM_OK;
}
