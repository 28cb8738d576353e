#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "contender.h"

#define GRAPH_NODES 4

/* Each copy of the weight has a graph of one product. */
typedef struct state {
    ggml_backend_t backend;
    struct ggml_context *weights, *others;
    ggml_backend_buffer_t weight_buffer, other_buffer;
    struct ggml_cgraph **graphs;
} state;

static void run(const contender *c, int copy) {
    const state *s = c->state;
    if (ggml_backend_graph_compute(s->backend, s->graphs[copy]) != GGML_STATUS_SUCCESS)
        die("ggml could not compute its graph");
}

static void destroy(contender *c) {
    state *s = c->state;
    ggml_backend_buffer_free(s->weight_buffer);
    ggml_backend_buffer_free(s->other_buffer);
    ggml_free(s->weights);
    ggml_free(s->others);
    ggml_backend_free(s->backend);
    free((void *)s->graphs);
    free(s);
}

static ggml_backend_buffer_type_t repacking_buffers(void) {
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    ggml_backend_dev_get_extra_bufts_t extras =
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    ggml_backend_buffer_type_t *type = extras ? extras(ggml_backend_reg_dev_get(cpu, 0)) : NULL;
    for (; type && *type; type++)
        if (strstr(ggml_backend_buft_name(*type), "REPACK")) return *type;
    die("this ggml was built without GGML_CPU_REPACK");
}

static struct ggml_context *tensor_context(int copies) {
    size_t each = 2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(GRAPH_NODES, false);
    return ggml_init((struct ggml_init_params){.mem_size = (copies + 1) * each, .no_alloc = true});
}

static enum ggml_type find_type(const char *name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        if (ggml_type_name(type) && ggml_is_quantized(type) &&
            !strcasecmp(ggml_type_name(type), name))
            return type;
    die("ggml has no quantized type of that name");
}

static bool repacks(const workload *w, enum ggml_type type) {
    struct ggml_context *context = tensor_context(1);
    struct ggml_tensor *weight = ggml_new_tensor_2d(context, type, w->k, w->n);
    ggml_backend_buffer_t buffer =
        ggml_backend_alloc_ctx_tensors_from_buft(context, repacking_buffers());
    bool has_kernel = buffer && weight->extra;
    ggml_backend_buffer_free(buffer);
    ggml_free(context);
    return has_kernel;
}

contender with_ggml(const workload *w, const char *type_name) {
    enum ggml_type type = find_type(type_name);
    if (w->k % ggml_blck_size(type) || w->n % 8) die("ggml needs K in whole blocks and N in 8s");
    bool repack = repacks(w, type);
    state *s = allocate(sizeof *s);
    size_t bytes = ggml_row_size(type, w->k) * w->n;
    contender c = {type_name, repack ? "of ggml, repacked" : "of ggml",
                   bytes,     copies_for(w, bytes),
                   NULL,      s,
                   run,       destroy};
    s->backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(s->backend, w->threads);
    s->weights = tensor_context(c.copies);
    s->others = tensor_context(c.copies);
    s->graphs = (struct ggml_cgraph **)allocate(c.copies * sizeof(void *));

    struct ggml_tensor *x = ggml_new_tensor_2d(s->others, GGML_TYPE_F32, w->k, w->m),
                       *first_y = NULL;
    for (int i = 0; i < c.copies; i++) {
        struct ggml_tensor *weight = ggml_new_tensor_2d(s->weights, type, w->k, w->n);
        struct ggml_tensor *y = ggml_mul_mat(s->others, weight, x);
        /* All copies write to one Y, as the other contenders do. */
        y->view_src = first_y;
        if (!first_y) first_y = y;
        s->graphs[i] = ggml_new_graph_custom(s->others, GRAPH_NODES, false);
        ggml_build_forward_expand(s->graphs[i], y);
    }
    s->weight_buffer = ggml_backend_alloc_ctx_tensors_from_buft(
        s->weights, repack ? repacking_buffers() : ggml_backend_cpu_buffer_type());
    s->other_buffer = ggml_backend_alloc_ctx_tensors(s->others, s->backend);
    if (!first_y || !s->weight_buffer || !s->other_buffer) die("ggml is out of memory");

    void *quantized = allocate(bytes);
    ggml_quantize_chunk(type, w->w, quantized, 0, w->n, w->k, NULL);
    for (struct ggml_tensor *weight = ggml_get_first_tensor(s->weights); weight;
         weight = ggml_get_next_tensor(s->weights, weight)) {
        ggml_backend_tensor_set(weight, quantized, 0, bytes);
    }
    free(quantized);
    ggml_backend_tensor_set(x, w->x, 0, ggml_nbytes(x));
    c.y = first_y->data;
    return c;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) (void)fputs(text, stderr);
}

void describe_ggml(void) {
    ggml_log_set(log_errors, NULL);
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    ggml_backend_get_features_t features =
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features");
    printf("ggml %s:", ggml_version());
    for (struct ggml_backend_feature *f = features ? features(cpu) : NULL; f && f->name; f++)
        printf(" %s", f->name);
    printf("\n");
    if (!ggml_cpu_has_avx2() && !ggml_cpu_has_dotprod())
        printf("This ggml has neither AVX2 nor NEON dot products, so it is no fair baseline.\n");
}
