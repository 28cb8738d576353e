#include <math.h>
#include <nibblemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* Fills an array of fp16 with two powers of two by turns, or an array of bytes with ones. */
static void fill_powers(nmm_array *a, int even, int odd) {
    int64_t count = a->rows * a->cols;
    if (!count) return;
    uint16_t *halves = a->data = allocate(2 * count);
    if (a->dtype == NMM_U8) memset(a->data, 1, count);
    else
        for (int64_t i = 0; i < count; i++)
            halves[i] = (uint16_t)((15 + (i % 2 ? odd : even)) << 10);
}

/* GGUF's own types have no quantizer, so all their groups get one grid, from -1 to 1. */
static void pack_on_grid(const workload *w, const state *s, const nmm_format_info *format) {
    nmm_plain plain = format->plain;
    int step = 1 - format->bits;
    uint8_t *codes = allocate(w->n * w->k);
    for (int64_t i = 0; i < w->n * w->k; i++)
        codes[i] =
            (uint8_t)fminf(rintf(ldexpf(w->w[i] + 1, -step)), (float)((1 << format->bits) - 1));
    plain.byte_codes = 1;
    plain.codes = (nmm_array){.data = codes, .dtype = NMM_U8, .rows = w->n, .cols = w->k};
    fill_powers(&plain.scales, step, step);
    fill_powers(&plain.zeros, 0, 0);
    fill_powers(&plain.super_scales, step, plain.zeros.data ? 0 : step);
    must(nmm_pack(s->context, &plain, &s->weight, NULL));
    free(codes);
    free(plain.scales.data);
    free(plain.zeros.data);
    free(plain.super_scales.data);
}

contender with_nibblemm(const workload *w, const char *name) {
    char scheme[NMM_NAME_BYTES];
    int length = (int)strcspn(name, "+");
    if (name[length] && strcmp(name + length, "+int8") != 0) die("only +int8 may follow a scheme");
    (void)snprintf(scheme, sizeof scheme, "%.*s", length, name);
    nmm_plan_options options = {.config = w->config,
                                .flags = name[length] ? NMM_QUANTIZE_X_INT8 : 0};

    state *s = allocate(sizeof *s);
    s->context = open_cpu(w->threads);
    nmm_format_info format = {0};
    must(nmm_format_parse(scheme, w->n, w->k, NMM_F16, &s->weight.format));
    must(nmm_format_describe(&s->weight.format, &format));
    size_t bytes = (format.packed_bytes + 63) / 64 * 64;
    contender c = {name, NULL, bytes, copies_for(w, bytes), NULL, s, run, destroy};

    nmm_array dense = matrix(w->w, w->n, w->k);
    void *packed = s->weight.data = allocate(bytes);
    s->weight.bytes = bytes;
    nmm_family family = s->weight.format.family;
    if (family >= NMM_Q4_1 && family <= NMM_Q6_K) pack_on_grid(w, s, &format);
    else must(nmm_quantize(s->context, &dense, NULL, &s->weight, NULL));
    s->weight.data = replicate(&c, packed);
    free(packed);

    nmm_problem problem = {s->weight.format, NMM_F32, NMM_F32, w->m, w->m, {0}};
    nmm_plan_info plan = {0};
    must(nmm_plan_create(s->context, &problem, &options, &s->plan));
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
