/* The steps of a mixture of experts on the GPU. */
#include "cuda/gpu.h"
#include "cuda/recipes.h"

nmm_status load_moe_kernel(nmm_context *context, const moe_job *job, const char *name,
                           void **function) {
    char recipe[RECIPE_BYTES];
    moe_recipe(&gpu_of(context)->target, job, recipe);
    return load_function(context, recipe, name, 0, function);
}

static nmm_status run(nmm_context *context, const moe_job *job, const char *name,
                      launch_shape shape, void *stream) {
    const gpu *g = gpu_of(context);
    void *function;
    TRY(load_moe_kernel(context, job, name, &function));
    visit v;
    TRY(enter_gpu(g, &v));
    return leave_gpu(&v, launch_function(g, function, shape, (void *[]){(void *)job}, stream));
}

nmm_status gpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream) {
    launch_shape octets = octet_grid(gpu_of(context), &job->y);
    if (step == MOE_COMBINE) return run(context, job, "combine", octets, stream);
    if (job->gathered.rows <= MOST_UNSORTED_PICKS) {
        octets.grid_x = job->gathered.rows + 1;
        return run(context, job, "route_and_gather", octets, stream);
    }
    launch_shape one = {.grid_x = 1, .threads = MAX_EXPERTS, .overlaps = true};
    TRY(run(context, job, "route", one, stream));
    return run(context, job, "gather", octets, stream);
}
