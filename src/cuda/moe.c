/* The steps of a mixture of experts on the GPU. */
#include "cuda/gpu.h"
#include "cuda/recipes.h"

#define MOST_THREADS 128
#define THREADS_PER_SM 4096 /* twice what it holds, so that SMs end together */

static launch_shape shape_of(const gpu *g, const moe_job *job, moe_step step) {
    if (step == MOE_ROUTE) return (launch_shape){.grid_x = 1, .threads = MAX_EXPERTS};
    const view *output = moe_step_output(job, step);
    int64_t octets = ceil_div(output->cols, 8), across = ceil_div(octets, MOST_THREADS);
    int64_t down = ceil_div((int64_t)g->target.sms * THREADS_PER_SM, octets);
    return (launch_shape){.grid_x = smaller(output->rows, down),
                          .grid_y = across,
                          .threads = (int)round_up(ceil_div(octets, across), 32)};
}

nmm_status load_moe_step(nmm_context *context, const moe_job *job, moe_step step, void **function) {
    static const char *const names[MOE_STEPS] = {"route", "gather", "activate", "combine"};
    char recipe[RECIPE_BYTES];
    moe_recipe(&gpu_of(context)->target, job->x.dtype, recipe);
    return load_function(context, recipe, names[step], 0, function);
}

nmm_status gpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream) {
    const gpu *g = gpu_of(context);
    void *function, *arguments[] = {(void *)job};
    TRY(load_moe_step(context, job, step, &function));
    launch_shape shape = shape_of(g, job, step);
    shape.overlaps = true;
    visit v;
    TRY(enter_gpu(g, &v));
    return leave_gpu(&v, launch_function(g, function, shape, arguments, stream));
}
