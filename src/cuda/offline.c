#include "cuda/offline.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/rows.h"

typedef struct offline {
    gpu gpu; /* first, for gpu_of(); it has no CUDA context */
    nmm_context *cpu;
} offline;

static nmm_context *cpu_of(const nmm_context *context) {
    return ((const offline *)context->state)->cpu;
}

static void close_offline(nmm_context *context) {
    nmm_context_destroy(cpu_of(context));
    unload_modules(gpu_of(context));
    free(context->state);
}

static nmm_status open_offline(nmm_context *context, int index, const char *arch) {
    (void)index;
    target named;
    TRY(named_target(arch ? arch : "", &named));
    offline *o = calloc(1, sizeof *o);
    if (!o) return NO_MEMORY("a context");
    o->gpu.target = named;
    context->state = o;
    nmm_status status =
        nmm_context_create(&(nmm_context_options){.device = "cpu", .threads = 1}, &o->cpu);
    if (status != NMM_OK) close_offline(context);
    return status;
}

static void describe_offline(nmm_context *context, nmm_device_info *info) {
    describe_target(&gpu_of(context)->target, info);
    (void)snprintf(info->device, sizeof info->device, "cuda");
    (void)snprintf(info->model, sizeof info->model, "a typical card");
}

static nmm_status run_rows_job(nmm_context *context, const rows_job *job, void *stream) {
    rows_kernel k;
    TRY(load_rows_job(context, job, &k));
    return cpu_backend.run_rows_job(cpu_of(context), job, stream);
}

static nmm_status run_weight_job(nmm_context *context, const weight_job *job, void *stream) {
    void *function;
    TRY(load_weight_job(context, job, &function));
    return cpu_backend.run_weight_job(cpu_of(context), job, stream);
}

static nmm_status run_moe_step(nmm_context *context, const moe_job *job, moe_step step,
                               void *stream) {
    void *function;
    TRY(load_moe_kernel(context, job, "combine", &function));
    return cpu_backend.run_moe_step(cpu_of(context), job, step, stream);
}

static nmm_status refuse_launch(nmm_context *context, const kernel *k, const operands *o) {
    (void)context, (void)k, (void)o;
    return FAIL(NMM_UNAVAILABLE, "this context only compiles");
}

static backend offline_backend;

static void assemble_backend(void) {
    backend *b = &offline_backend;
    *b = cpu_backend;
    b->name = cuda_backend.name;
    b->digest = cuda_backend.digest;
    b->compiles = true;
    b->open = open_offline;
    b->close = close_offline;
    b->describe = describe_offline;
    b->list_configs = cuda_backend.list_configs;
    b->default_config = cuda_backend.default_config;
    b->compile = cuda_backend.compile;
    b->write_recipe = cuda_backend.write_recipe;
    b->workspace_bytes = cuda_backend.workspace_bytes;
    b->launch = refuse_launch;
    b->run_rows_job = run_rows_job;
    b->run_weight_job = run_weight_job;
    b->run_moe_step = run_moe_step;
}

const backend *gpu_offline_backend(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, assemble_backend);
    return &offline_backend;
}
