/* A mixture of experts: two products with stacks, and the steps of portable/moe.h around them. */
#include "core/check.h"
#include "core/context.h"
#include "plan/plan.h"
#include "tune/choose.h"

#define SECTION_ALIGNMENT 128 /* a cache line */

typedef struct moe_run {
    moe_job job;
    gate_terms gate;
    nmm_plan_options options[2];
    nmm_operand ends;
    nmm_call products[2];
    size_t bytes; /* of the whole workspace */
} moe_run;

/* NULL while there is no workspace. */
static void *take(moe_run *r, uint8_t *workspace, int64_t bytes) {
    size_t at = r->bytes;
    r->bytes += (size_t)round_up(bytes, SECTION_ALIGNMENT);
    return workspace ? workspace + at : NULL;
}

/* A row for each pick, aligned as a product likes them. */
static view take_rows(moe_run *r, uint8_t *workspace, int64_t cols) {
    view v = dense_view(NULL, r->job.x.dtype, r->job.ids.rows * r->job.ids.cols, cols);
    v.row_stride = round_up(cols, 8);
    v.data = take(r, workspace, v.rows * v.row_stride * dtype_bits(v.dtype) / 8);
    return v;
}

static nmm_array array_of(const view *v) {
    return (nmm_array){v->data, (nmm_dtype)v->dtype, v->rows, v->cols, .row_stride = v->row_stride};
}

/* Places all but the products' own workspace, which is the rest. */
static void lay_out(moe_run *r, const nmm_moe_call *call, uint8_t *workspace) {
    moe_job *job = &r->job;
    r->bytes = 0;
    job->gathered = take_rows(r, workspace, call->gate_up->format.k);
    job->activated = take_rows(r, workspace, call->down->format.k);
    job->ends = take(r, workspace, 4 * (int64_t)job->experts);
    job->pick_rows = take(r, workspace, 4 * job->gathered.rows);
    r->ends = (nmm_operand){NMM_ENDS, {job->ends, NMM_I32, .rows = 1, .cols = job->experts}};
    r->products[0] = (nmm_call){call->gate_up, array_of(&job->gathered), .bias = call->gate_up_bias,
                                .y = array_of(&job->activated)};
    r->products[1] = (nmm_call){call->down, array_of(&job->activated), .bias = call->down_bias,
                                .y = array_of(&job->gathered)};
}

static nmm_status prepare(nmm_context *context, const nmm_moe_call *call,
                          const nmm_plan_options *options, moe_run *r) {
    CHECK_GIVEN(context);
    TRY(check_moe_call(context, call, &r->job, &r->gate));
    nmm_plan_options shared = options ? *options : default_plan_options;
    if (shared.config) return REFUSE("options: they name a config, but there are two products");
    if (shared.flags & GATE_FLAGS)
        return REFUSE("options: the activation goes in the call, and the shapes imply the gate");
    shared.flags |= NMM_OVERLAP;
    r->options[0] = r->options[1] = shared;
    r->options[0].flags |= call->activation ? call->activation : NMM_SILU;
    if (call->gate_up->format.n > call->down->format.k) r->options[0].flags |= NMM_GATED;
    lay_out(r, call, NULL);
    size_t most = 0;
    for (int i = 0; i < COUNT_OF(r->products); i++) {
        size_t bytes;
        r->products[i].stream = call->stream;
        TRY(nmm_linear_workspace(context, &r->products[i], &r->options[i], &bytes));
        if (bytes > most) most = bytes;
    }
    r->bytes = r->job.x.rows ? r->bytes + most : 0;
    return NMM_OK;
}

static nmm_status run(nmm_context *context, const nmm_moe_call *call, moe_run *r,
                      uint8_t *workspace, size_t bytes) {
    lay_out(r, call, workspace);
    const backend *b = context->backend;
    TRY(b->run_moe_step(context, &r->job, MOE_GATHER, call->stream));
    for (int i = 0; i < COUNT_OF(r->products); i++) {
        nmm_call *product = &r->products[i];
        product->workspace = workspace + r->bytes;
        product->workspace_bytes = bytes - r->bytes;
        product->stream = call->stream;
        product->operands = &r->ends;
        product->operand_count = 1;
        TRY(run_linear(context, product, &r->options[i], &(mixture_part){i ? NULL : &r->gate}));
    }
    return b->run_moe_step(context, &r->job, MOE_COMBINE, call->stream);
}

nmm_status nmm_moe_workspace(nmm_context *context, const nmm_moe_call *call,
                             const nmm_plan_options *options, size_t *bytes) {
    CHECK_GIVEN(bytes);
    moe_run r;
    TRY(prepare(context, call, options, &r));
    *bytes = r.bytes;
    return NMM_OK;
}

nmm_status nmm_moe(nmm_context *context, const nmm_moe_call *call,
                   const nmm_plan_options *options) {
    moe_run r;
    TRY(prepare(context, call, options, &r));
    if (!r.bytes) return NMM_OK;
    if (call->workspace) {
        TRY(check_bytes(context, "workspace", call->workspace, call->workspace_bytes, r.bytes));
        return run(context, call, &r, call->workspace, call->workspace_bytes);
    }
    void *borrowed;
    TRY(context->backend->borrow(context, r.bytes, call->stream, &borrowed));
    nmm_status status = run(context, call, &r, borrowed, r.bytes);
    context->backend->give_back(context, borrowed, call->stream);
    return status;
}
