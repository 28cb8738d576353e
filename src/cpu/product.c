/* A product's configs, its workspace and its launch. */
#include <stdlib.h>

#include "core/check.h"
#include "core/error.h"
#include "core/format.h"
#include "core/parallel.h"
#include "cpu/cpu.h"

struct kernel {
    problem problem;
    const kernel_set *kernels;
};

void cpu_list_configs(nmm_context *context, const problem *p, config_list *list) {
    (void)context, (void)p;
    list->count = 1;
    list->items[0] = (config){"rows-m16-n64", TILE_M, BLOCK_ROWS, BLOCK_COLS, 1, true, 0};
}

int cpu_default_config(nmm_context *context, const problem *p, const config_list *list) {
    (void)context, (void)p, (void)list;
    return 0;
}

nmm_status cpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made) {
    (void)c;
    *made = malloc(sizeof **made);
    if (!*made) return NO_MEMORY("a kernel");
    **made = (kernel){*p, kernels_of(context)};
    return NMM_OK;
}

size_t cpu_workspace_bytes(const kernel *k, int64_t m) {
    const layout *l = &k->problem.layout;
    return (size_t)(m * (l->k + x_scale_cols(l))) * sizeof(float);
}

typedef struct tiles {
    const kernel_set *kernels;
    product product;
} tiles;

static void run_tile(void *argument, int64_t item, int worker) {
    (void)worker;
    const tiles *t = argument;
    int64_t across = t->product.layout->row_blocks;
    t->kernels->multiply(&t->product, item / across * TILE_M, item % across * BLOCK_ROWS);
}

nmm_status cpu_launch(nmm_context *context, const kernel *k, const operands *o) {
    const layout *l = &k->problem.layout;
    const nmm_format *format = &k->problem.format;
    int64_t m = o->x.rows;
    tiles t = {k->kernels, {l, o, o->x, o->x_scales}};
    if (dtype_is_float(o->x.dtype)) {
        int dtype = !l->x_codes ? DTYPE_F32 : l->x_codes == DTYPE_I4 ? DTYPE_I8 : l->x_codes;
        rows_job job = {
            .from = o->x,
            .to = dense_view(o->workspace, dtype, m, l->k),
            .scales = dense_view((float *)o->workspace + m * l->k, DTYPE_F32, m, x_scale_cols(l)),
            .gather = format->has_perm ? (const int32_t *)(o->weight + l->perm_at) : NULL,
            .fixed_scale = format->has_x_scale ? (const float *)(o->weight + l->x_scale_at) : NULL,
            .hadamard = format->hadamard,
            .x_codes = l->x_codes,
        };
        cpu_run_rows_job(context, &job, NULL);
        t.product.x = job.to;
        t.product.x_scales = job.scales;
    }
    int64_t items = ceil_div(m, TILE_M) * l->row_blocks;
    parallel_run(context, (int)smaller(parallel_threads(context), items), items, run_tile, &t);
    return NMM_OK;
}
