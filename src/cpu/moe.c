/* The steps of a mixture of experts on the CPU. */
#include "core/parallel.h"
#include "cpu/cpu.h"

#define WORKER_ELEMENTS 32768 /* fewer are not worth a thread */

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
    for (int col = 0; col < moe_step_output(r->job, r->step)->cols; col += 8)
        run_moe_item(r->job, r->step, (int)row, col);
}

nmm_status cpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream) {
    (void)stream;
    if (step == MOE_ROUTE) {
        route(job);
        return NMM_OK;
    }
    const view *output = moe_step_output(job, step);
    int64_t workers = ceil_div(output->rows * output->cols, WORKER_ELEMENTS);
    if (workers > 1) workers = smaller(workers, parallel_threads(context));
    return parallel_run(context, (int)workers, output->rows, run_row, &(step_run){job, step});
}
