/* The steps of a mixture of experts around its two products. A *pick* is one of a token's k
 * experts, and each gets a row of its own, among those of its expert. */
#ifndef NMM_PORTABLE_MOE_H
#define NMM_PORTABLE_MOE_H

#include "portable/view.h"

typedef enum moe_step { MOE_ROUTE, MOE_GATHER, MOE_ACTIVATE, MOE_COMBINE, MOE_STEPS } moe_step;

/* As nmm_activation. */
enum { ACTIVATION_SILU, ACTIVATION_RELU, ACTIVATION_RELU2, ACTIVATION_GELU, ACTIVATION_GELU_TANH };

typedef struct moe_job {
    view x, ids, weights, y;
    /* In the workspace. The second product's results take the place of `gathered`. */
    view gathered, first, activated;
    int32_t *ends;      /* of each expert's rows */
    int32_t *pick_rows; /* [M, k]; -1 where an id names no expert */
    int experts, activation, weights_on_input;
    float limit, alpha, beta; /* `limit` is infinite for none */
} moe_job;

/* -1 for none. */
PORTABLE int expert_of_pick(const moe_job *job, int pick) {
    int k = (int)job->ids.cols, id = *(const int32_t *)view_address(&job->ids, pick / k, pick % k);
    return id >= 0 && id < job->experts ? id : -1;
}

/* An item of the last three steps is an octet of one row of this. */
PORTABLE const view *moe_step_output(const moe_job *job, moe_step step) {
    return step == MOE_GATHER ? &job->gathered : step == MOE_ACTIVATE ? &job->activated : &job->y;
}

PORTABLE void gather_octet(const moe_job *job, int pick, int col) {
    int row = job->pick_rows[pick], k = (int)job->ids.cols;
    if (row < 0) return;
    float values[8];
    load_octet(&job->x, pick / k, col, values);
    if (job->weights_on_input) {
        float weight = view_float(&job->weights, pick / k, pick % k);
        EACH(i, 8) values[i] *= weight;
    }
    store_octet(&job->gathered, row, col, values);
}

/* Each passes a NaN on. */
PORTABLE float activated(const moe_job *job, float x) {
    float positive = x < 0 ? 0 : x;
    switch (job->activation) {
    case ACTIVATION_SILU: return x / (1 + expf(-job->alpha * x));
    case ACTIVATION_RELU: return positive;
    case ACTIVATION_RELU2: return positive * positive;
    case ACTIVATION_GELU: return 0.5F * x * erfcf(-0.70710678F * x);
    default: return x / (1 + expf(-1.5957691F * (x + 0.044715F * x * x * x)));
    }
}

PORTABLE void activate_octet(const moe_job *job, int row, int col) {
    if (row >= job->ends[job->experts - 1]) return;
    float gates[8], ups[8] = {0}, limit = job->limit;
    bool gated = job->first.cols > job->activated.cols;
    load_octet(&job->first, row, col, gates);
    if (gated) load_octet(&job->first, row, job->activated.cols + col, ups);
    EACH(i, 8) gates[i] = activated(job, gates[i] > limit ? limit : gates[i]);
    if (gated)
        EACH(i, 8)
            gates[i] *= (ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i]) + job->beta;
    store_octet(&job->activated, row, col, gates);
}

PORTABLE void combine_octet(const moe_job *job, int token, int col) {
    float sums[8] = {0}, values[8];
    for (int j = 0; j < job->ids.cols; j++) {
        int row = job->pick_rows[token * job->ids.cols + j];
        if (row < 0) continue;
        float weight = job->weights_on_input ? 1 : view_float(&job->weights, token, j);
        load_octet(&job->gathered, row, col, values);
        EACH(i, 8) sums[i] += weight * values[i];
    }
    store_octet(&job->y, token, col, sums);
}

PORTABLE void run_moe_item(const moe_job *job, moe_step step, int row, int col) {
    if (step == MOE_GATHER) gather_octet(job, row, col);
    else if (step == MOE_ACTIVATE) activate_octet(job, row, col);
    else combine_octet(job, row, col);
}

#endif
