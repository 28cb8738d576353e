/* The steps of a mixture of experts around its two products. A *pick* is one of a token's k
 * experts, and each gets a row of its own, among those of its expert. */
#ifndef NMM_PORTABLE_MOE_H
#define NMM_PORTABLE_MOE_H

#include "portable/view.h"

/* The first sorts the picks by expert, and gives each its row of X. */
typedef enum moe_step { MOE_GATHER, MOE_COMBINE } moe_step;

typedef struct moe_job {
    view x, ids, weights, y;
    /* In the workspace. The second product's results take the place of `gathered`. */
    view gathered, activated;
    int32_t *ends;      /* of each expert's rows */
    int32_t *pick_rows; /* [M, k]; -1 where an id names no expert */
    int experts, weights_on_input;
} moe_job;

/* -1 for none. */
PORTABLE int expert_of_pick(const moe_job *job, int pick) {
    int k = (int)job->ids.cols, id = *(const int32_t *)view_address(&job->ids, pick / k, pick % k);
    return id >= 0 && id < job->experts ? id : -1;
}

/* An item of a step is an octet of one row of this. */
PORTABLE const view *moe_step_output(const moe_job *job, moe_step step) {
    return step == MOE_GATHER ? &job->gathered : &job->y;
}

PORTABLE void gather_octet(const moe_job *job, int pick, int row, int col) {
    int k = (int)job->ids.cols;
    if (row < 0) return;
    float values[8];
    load_octet(&job->x, pick / k, col, values);
    if (job->weights_on_input) {
        float weight = view_float(&job->weights, pick / k, pick % k);
        EACH(i, 8) values[i] *= weight;
    }
    store_octet(&job->gathered, row, col, values);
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

#endif
