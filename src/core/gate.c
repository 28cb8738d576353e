#include "core/gate.h"

#include "core/check.h"

_Static_assert(GATE_RELU == NMM_RELU && GATE_RELU2 == NMM_RELU2 && GATE_SILU == NMM_SILU &&
                   GATE_GELU == NMM_GELU && GATE_GELU_TANH == NMM_GELU_TANH &&
                   GATE_HAS_UP == NMM_GATED,
               "portable code has the header's flags");

problem before_gate(const problem *p) {
    problem sums = *p;
    sums.operation.flags &= ~(uint32_t)(GATE_FLAGS | NMM_WITH_RESIDUAL);
    sums.y_dtype = NMM_F32;
    sums.y_cols = p->format.n;
    return sums;
}

static view sums_at(const problem *p, int64_t m, void *room) {
    view sums = dense_view(room, NMM_F32, m, p->format.n);
    sums.row_stride = round_up(sums.cols, 4);
    return sums;
}

size_t gate_sums_bytes(const problem *p, int64_t m) {
    return (size_t)(m * sums_at(p, m, NULL).row_stride) * sizeof(float);
}

gate_job split_off_gate(const problem *p, operands *o, void *room) {
    gate_job job = {sums_at(p, o->y.rows, room), o->by_role[NMM_RESIDUAL], o->y,
                    (int)(p->operation.flags & GATE_FLAGS), gate_terms_of(o)};
    o->y = job.sums;
    o->by_role[NMM_RESIDUAL] = (view){0};
    return job;
}

gate_terms gate_terms_of(const operands *o) {
    return o->gate ? *o->gate : (gate_terms){.limit = INFINITY, .alpha = 1};
}
