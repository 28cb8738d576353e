/* The steps of a mixture of experts around its two products. A *pick* is one of a token's k
 * experts, and each gets a row of its own, among those of its expert. */
#ifndef NMM_PORTABLE_MOE_H
#define NMM_PORTABLE_MOE_H

#include "portable/view.h"

/* The first sorts the picks by expert, and gives each its row of X. */
typedef enum moe_step { MOE_GATHER, MOE_COMBINE } moe_step;

typedef struct moe_job {
    view x, ids, weights, y;
    /* In the workspace, in whole octets. The second product's results take the place of `gathered`.
     */
    view gathered, activated;
    int32_t *ends;      /* of each expert's rows */
    int32_t *pick_rows; /* [M, k]; -1 where an id names no expert */
    int experts, weights_on_input;
} moe_job;

/* -1 for none. */
PORTABLE int expert_of_pick(const moe_job *job, int pick) {
    const view *ids = &job->ids;
    int k = (int)ids->cols;
    bool is_dense = ids->col_stride == 1 && ids->row_stride == k; /* which spares a division */
    int id = ((const int32_t *)ids->data)[is_dense ? pick : view_index(ids, pick / k, pick % k)];
    return id >= 0 && id < job->experts ? id : -1;
}

/* `values` is an octet of the pick's token. */
PORTABLE void place_octet(const moe_job *job, int token, int j, int row, int col,
                          const float values[8]) {
    if (row < 0) return;
    if (!job->weights_on_input) {
        store_wide_octet(&job->gathered, row, col, values);
        return;
    }
    float weight = view_float(&job->weights, token, j), weighed[8];
    EACH(i, 8) weighed[i] = values[i] * weight;
    store_wide_octet(&job->gathered, row, col, weighed);
}

/* A GPU waits once for this many loads. */
#define PICKS_AT_ONCE 8

PORTABLE void read_pick_rows(const moe_job *job, int token, int first, int rows[PICKS_AT_ONCE]) {
    int k = (int)job->ids.cols;
    EACH(j, PICKS_AT_ONCE) rows[j] = first + j < k ? job->pick_rows[token * k + first + j] : -1;
}

/* An item of either step is an octet of a token. */
PORTABLE void gather_octet(const moe_job *job, int token, int col) {
    float values[8];
    load_octet(&job->x, token, col, values);
    for (int first = 0; first < job->ids.cols; first += PICKS_AT_ONCE) {
        int rows[PICKS_AT_ONCE];
        read_pick_rows(job, token, first, rows);
        EACH(j, PICKS_AT_ONCE) place_octet(job, token, first + j, rows[j], col, values);
    }
}

PORTABLE void combine_octet(const moe_job *job, int token, int col) {
    float sums[8] = {0};
    for (int first = 0; first < job->ids.cols; first += PICKS_AT_ONCE) {
        int rows[PICKS_AT_ONCE];
        float weights[PICKS_AT_ONCE], values[8];
        octet_bytes results[PICKS_AT_ONCE];
        read_pick_rows(job, token, first, rows);
        EACH(j, PICKS_AT_ONCE) {
            weights[j] = view_float(&job->weights, token, smaller(first + j, job->ids.cols - 1));
            fetch_octet(&job->gathered, larger(rows[j], 0), col, &results[j]);
        }
        EACH(j, PICKS_AT_ONCE) {
            if (rows[j] < 0) continue;
            widen_octet(job->gathered.dtype, &results[j], values);
            EACH(i, 8) sums[i] += (job->weights_on_input ? 1 : weights[j]) * values[i];
        }
    }
    store_octet(&job->y, token, col, sums);
}

#endif
