#include <nibblemm.h>
#include <stdio.h>
#include <stdlib.h>

#include "contender.h"

typedef struct state {
    nmm_context *context;
    nmm_plan *plan;
    nmm_weight weight; /* the first copy */
    nmm_call call;
} state;

static void must(nmm_status status) {
    if (status != NMM_OK) die(nmm_last_error());
}

static nmm_context *open_cpu(int threads) {
    nmm_context *context;
    must(nmm_context_create(&(nmm_context_options){.device = "cpu", .threads = threads}, &context));
    return context;
}

static nmm_array matrix(const float *data, int64_t rows, int64_t cols) {
    return (nmm_array){.data = (void *)data, .dtype = NMM_F32, .rows = rows, .cols = cols};
}

static void run(const contender *c, int copy) {
    const state *s = c->state;
    nmm_weight weight = s->weight;
    weight.data = (char *)weight.data + copy * c->weight_bytes;
    nmm_call call = s->call;
    call.weight = &weight;
    must(nmm_plan_run(s->plan, &call));
}

static void destroy(contender *c) {
    state *s = c->state;
    nmm_plan_destroy(s->plan);
    nmm_context_destroy(s->context);
    free(s->weight.data);
    free(s->call.y.data);
    free(s->call.workspace);
    free(s);
}

contender with_nibblemm(const workload *w, const char *scheme) {
    state *s = allocate(sizeof *s);
    s->context = open_cpu(w->threads);
    nmm_format_info format = {0};
    must(nmm_format_parse(scheme, w->n, w->k, NMM_F16, &s->weight.format));
    must(nmm_format_describe(&s->weight.format, &format));
    size_t bytes = (format.packed_bytes + 63) / 64 * 64;
    contender c = {scheme, bytes, copies_for(w, bytes), NULL, s, run, destroy};

    nmm_array dense = matrix(w->w, w->n, w->k);
    void *packed = s->weight.data = allocate(bytes);
    s->weight.bytes = bytes;
    must(nmm_quantize(s->context, &dense, NULL, &s->weight, NULL));
    s->weight.data = replicate(&c, packed);
    free(packed);

    nmm_problem problem = {s->weight.format, NMM_F32, NMM_F32, w->m, w->m, {0}};
    nmm_plan_info plan = {0};
    must(nmm_plan_create(s->context, &problem, &(nmm_plan_options){.config = w->config}, &s->plan));
    must(nmm_plan_describe(s->plan, w->m, &plan));
    c.y = allocate(w->m * w->n * sizeof(float));
    s->call = (nmm_call){.x = matrix(w->x, w->m, w->k),
                         .y = matrix(c.y, w->m, w->n),
                         .workspace = allocate(plan.workspace_bytes),
                         .workspace_bytes = plan.workspace_bytes};
    return c;
}

size_t describe_nibblemm(void) {
    nmm_context *context = open_cpu(0);
    nmm_device_info info = {0};
    must(nmm_context_describe(context, &info));
    nmm_context_destroy(context);
    printf("nibblemm %s: %s on %s\n", nmm_version(), info.arch, info.model);
    return (size_t)info.cache_bytes;
}
