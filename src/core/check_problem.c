/* The rules for weights and problems. */
#include <inttypes.h>

#include "base/error.h"
#include "core/check.h"
#include "core/context.h"
#include "format/format.h"

nmm_status check_bytes(nmm_context *context, const char *name, const void *data, size_t bytes,
                       size_t needed) {
    if (!data) return REFUSE("%s is missing: it needs %zu bytes, and is NULL", name, needed);
    if (bytes < needed) return REFUSE("%s: it has %zu bytes; it needs %zu", name, bytes, needed);
    if ((uintptr_t)data % NMM_ALIGNMENT)
        return REFUSE("%s: the address %p must be aligned to %d bytes", name, data, NMM_ALIGNMENT);
    return context->backend->check_memory(context, name, data);
}

nmm_status check_weight(nmm_context *context, const char *name, const nmm_weight *weight,
                        layout *l) {
    if (!weight) return REFUSE("%s is NULL", name);
    CHECK_RESERVED(name, weight);
    TRY(lone_layout(name, &weight->format, l));
    return check_bytes(context, name, weight->data, weight->bytes, (size_t)l->bytes);
}

view packed_view(const void *packed, const layout *l) {
    return dense_view(packed, NMM_U8, 1, stack_bytes(l));
}

uint32_t x_code_dtypes(const layout *l) {
    if (!l->x_codes) return 0;
    return DTYPE_SET(l->x_codes) | (l->x_codes == NMM_I4 ? DTYPE_SET(NMM_I8) : 0);
}

nmm_status check_m(const char *name, int64_t m, int64_t n) {
    if (m >= 0 && m <= MAX_M && m * n <= MAX_OUTPUTS) return NMM_OK;
    return REFUSE("%s: M is %" PRId64 "; it must be from 0 to 2^30, with M * N at most 2^39", name,
                  m);
}

nmm_status check_plan_options(const nmm_plan_options *options) {
    CHECK_RESERVED("options", options);
    if ((unsigned)options->effort > NMM_EXHAUSTIVE)
        return REFUSE("options: effort is %d; it must be an nmm_effort", (int)options->effort);
    if (options->tuning_seconds >= 0) return NMM_OK;
    return REFUSE("options: tuning_seconds is %g; it must not be negative",
                  options->tuning_seconds);
}

static nmm_status apply_quantize_x(problem *p) {
    uint32_t flags = p->operation.flags & QUANTIZE_X_FLAGS;
    if (!flags) return NMM_OK;
    if (flags == QUANTIZE_X_FLAGS) return REFUSE("quantize_x: the options name both int8 and fp8");
    const char *reason = against_quantize_x(&p->format, &p->layout, flags);
    if (reason) {
        char scheme[NMM_NAME_BYTES];
        format_name(&p->format, scheme);
        return REFUSE("quantize_x: %s cannot take it, since %s", scheme, reason);
    }
    p->layout.x_codes = (int)x_codes_under(&p->format, flags);
    p->layout.by_quantize_x = true;
    return NMM_OK;
}

nmm_status check_problem(const nmm_problem *given, const nmm_plan_options *options, problem *p) {
    CHECK_RESERVED("problem", given);
    TRY(check_plan_options(options));
    *p =
        state_problem(&given->format, given->x_dtype, given->y_dtype, options->flags, given->max_m);
    uint32_t unknown = p->operation.flags & ~feature_flags();
    if (unknown) return REFUSE("options: flags 0x%x are unknown", unknown);
    TRY(format_layout(&p->format, &p->layout));
    TRY(apply_quantize_x(p));
    if (p->layout.experts && operation_has(p->operation, NMM_WITH_RESIDUAL))
        return REFUSE("residual: a product with a stack takes none");
    if (__builtin_popcount(p->operation.flags & ACTIVATION_FLAGS) > 1)
        return REFUSE("options: they name more than one activation");
    bool gated = operation_has(p->operation, NMM_GATED);
    if (gated && p->format.n % 2)
        return REFUSE("gated: N is %" PRId64 "; it must be even", p->format.n);
    p->y_cols = gated ? p->format.n / 2 : p->format.n;
    TRY(check_dtype("x", p->x_dtype, FLOAT_DTYPES | x_code_dtypes(&p->layout)));
    TRY(check_dtype("y", p->y_dtype, FLOAT_DTYPES));
    TRY(check_m("max_m", given->max_m, p->format.n));
    if (given->min_m < 0 || given->min_m > given->max_m)
        return REFUSE("min_m: it is %" PRId64 "; it must be from 0 to max_m, which is %" PRId64,
                      given->min_m, given->max_m);
    return NMM_OK;
}
