/* The steps of a mixture of experts on the CPU. */
#include "cpu/cpu.h"

/* A counting sort. */
static void route(const moe_job *job) {
    int32_t picks = (int32_t)job->gathered.rows, counts[MAX_EXPERTS] = {0}, end = 0;
    for (int pick = 0; pick < picks; pick++) {
        int expert = expert_of_pick(job, pick);
        job->pick_rows[pick] = expert < 0 ? -1 : counts[expert]++;
    }
    for (int expert = 0; expert < job->experts; expert++) job->ends[expert] = end += counts[expert];
    for (int pick = 0; pick < picks; pick++) {
        int expert = expert_of_pick(job, pick);
        if (expert > 0) job->pick_rows[pick] += job->ends[expert - 1];
    }
}

typedef struct step_run {
    const moe_job *job;
    moe_step step;
} step_run;

static void run_row(void *argument, int64_t row, int worker) {
    (void)worker;
    const step_run *r = argument;
    for (int col = 0; col < r->job->y.cols; col += 8) {
        if (r->step == MOE_GATHER) gather_octet(r->job, (int)row, col);
        else combine_octet(r->job, (int)row, col);
    }
}

nmm_status cpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream) {
    (void)stream;
    if (step == MOE_GATHER) route(job);
    return cpu_run_on_rows(context, &job->y, run_row, &(step_run){job, step});
}
