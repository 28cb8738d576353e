/* The rules for the operands of a mixture of experts. */
#include <inttypes.h>
#include <math.h>

#include "core/check.h"

static nmm_status check_stack(nmm_context *context, const char *name, const nmm_weight *weight,
                              view *packed) {
    if (!weight) return REFUSE("%s is NULL", name);
    CHECK_RESERVED(name, weight);
    layout l;
    TRY(format_layout(&weight->format, &l));
    if (!l.experts) return REFUSE("%s: it is one weight; it must be a stack of experts", name);
    *packed = packed_view(weight->data, &l);
    return check_bytes(context, name, weight->data, weight->bytes, (size_t)stack_bytes(&l));
}

static nmm_status check_pair(const nmm_format *first, const nmm_format *second) {
    if (second->experts == first->experts && second->n == first->k &&
        (first->n == 2 * second->k || first->n == second->k))
        return NMM_OK;
    return REFUSE("down: it is [%d, %" PRId64 ", %" PRId64 "], and gate_up is [%d, %" PRId64
                  ", %" PRId64
                  "]; they must be [E, H, I] and [E, 2I, H], or [E, I, H] with no gate",
                  second->experts, second->n, second->k, first->experts, first->n, first->k);
}

static nmm_status check_formula(const nmm_moe_call *call, gate_terms *terms) {
    if (call->activation & ~(uint32_t)ACTIVATION_FLAGS || __builtin_popcount(call->activation) > 1)
        return REFUSE("activation: it is %u; it must be one flag, such as NMM_SILU",
                      call->activation);
    if (!(call->limit >= 0)) return REFUSE("limit: it is %g; it must be above 0", call->limit);
    if (!isfinite(call->alpha) || !isfinite(call->beta))
        return REFUSE("alpha and beta: they are %g and %g; both must be finite", call->alpha,
                      call->beta);
    *terms = (gate_terms){call->limit > 0 ? call->limit : INFINITY,
                          call->alpha != 0 ? call->alpha : 1, call->beta};
    if (terms->alpha != 1 && call->activation & ~(uint32_t)NMM_SILU)
        return REFUSE("alpha: it is %g, but only SiLU takes one", call->alpha);
    if (call->beta != 0 && call->gate_up->format.n == call->down->format.k)
        return REFUSE("beta: it is %g, but these experts have no gate", call->beta);
    return NMM_OK;
}

static nmm_status check_bias(nmm_context *context, const char *name, const nmm_array *bias,
                             const nmm_format *of, view *v) {
    array_rule rule = {name, FLOAT_DTYPES, .rows = of->experts, .cols = of->n};
    return bias->data ? check_array(context, bias, rule, v) : NMM_OK;
}

nmm_status check_moe_call(nmm_context *context, const nmm_moe_call *call, moe_job *job,
                          gate_terms *terms) {
    CHECK_GIVEN(call);
    CHECK_RESERVED("call", call);
    enum { GATE_UP, DOWN, X, IDS, WEIGHTS, GATE_UP_BIAS, DOWN_BIAS, INPUTS };
    static const char *const names[INPUTS] = {"gate_up", "down",         "x",        "ids",
                                              "weights", "gate_up_bias", "down_bias"};
    view in[INPUTS] = {{0}};
    TRY(check_stack(context, names[GATE_UP], call->gate_up, &in[GATE_UP]));
    TRY(check_stack(context, names[DOWN], call->down, &in[DOWN]));
    const nmm_format *first = &call->gate_up->format, *second = &call->down->format;
    TRY(check_pair(first, second));
    int64_t m = call->x.rows, k = call->ids.cols, h = first->k;
    TRY(check_m("x", m, 1));
    if (k < 1 || k > MAX_M || m * k > MAX_M)
        return REFUSE("ids: k is %" PRId64 "; it must be at least 1, with M * k at most 2^30", k);
    TRY(check_m("x", m * k, larger(first->n, h)));
    TRY(check_array(context, &call->x, (array_rule){"x", FLOAT_DTYPES, .rows = m, .cols = h},
                    &in[X]));
    array_rule picks = {"ids", DTYPE_SET(NMM_I32), .rows = m, .cols = k};
    TRY(check_array(context, &call->ids, picks, &in[IDS]));
    picks.name = "weights", picks.dtypes = FLOAT_DTYPES;
    TRY(check_array(context, &call->weights, picks, &in[WEIGHTS]));
    TRY(check_bias(context, names[GATE_UP_BIAS], &call->gate_up_bias, first, &in[GATE_UP_BIAS]));
    TRY(check_bias(context, names[DOWN_BIAS], &call->down_bias, second, &in[DOWN_BIAS]));
    *job = (moe_job){.x = in[X],
                     .ids = in[IDS],
                     .weights = in[WEIGHTS],
                     .experts = first->experts,
                     .weights_on_input = call->weights_on_input != 0};
    TRY(check_formula(call, terms));
    TRY(check_array(context, &call->y, (array_rule){"y", FLOAT_DTYPES, m, h, .output = true},
                    &job->y));
    view workspace = dense_view(call->workspace_bytes ? call->workspace : NULL, NMM_U8, 1,
                                (int64_t)call->workspace_bytes);
    for (int i = 0; i < INPUTS; i++) {
        TRY(check_apart("y", &job->y, names[i], &in[i]));
        TRY(check_apart("workspace", &workspace, names[i], &in[i]));
    }
    return check_apart("workspace", &workspace, "y", &job->y);
}
