/* Quantizing, packing and their inverses on the GPU. */
#include "cuda/gpu.h"
#include "cuda/recipes.h"

#define MAX_CTAS (1 << 20)

/* A lane takes an octet at a time, and a few of them in all. */
static int team_for(const weight_job *job) {
    const layout *l = &job->layout;
    if (job->task == TASK_FIND_FAULT || job->task == TASK_ROUND_COLUMNS) return 32;
    if (job->task != TASK_CHOOSE_SCALES) return 1;
    if (!l->group) return 32;
    return l->scale_rows > 1 ? l->group / 8 : (int)larger(2, l->group / 32);
}

nmm_status load_weight_job(nmm_context *context, const weight_job *job, void **function) {
    char recipe[RECIPE_BYTES];
    weight_job_recipe(&gpu_of(context)->target, job, recipe);
    return load_function(context, recipe, "weights", 0, function);
}

nmm_status gpu_run_weight_job(nmm_context *context, const weight_job *job, void *stream) {
    const gpu *g = gpu_of(context);
    void *function;
    TRY(load_weight_job(context, job, &function));
    weight_job shared_out = *job;
    shared_out.team = team_for(job);
    int64_t items = weight_job_items(job);
    launch_shape shape = {
        .grid_x = smaller(ceil_div(items * shared_out.team, WEIGHT_JOB_THREADS), MAX_CTAS),
        .threads = WEIGHT_JOB_THREADS};
    void *arguments[] = {&shared_out, &items};
    visit v;
    TRY(enter_gpu(g, &v));
    return leave_gpu(&v, launch_function(g, function, shape, arguments, stream));
}
