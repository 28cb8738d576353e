/* Runs a product: cuts it into items, and hands them to threads in one parallel loop. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "core/activations.h"
#include "core/gate.h"
#include "core/parallel.h"
#include "cpu/cpu.h"

#define SLAB_ROWS 1024         /* of X are prepared at once, which bounds the workspace */
#define PREPARE_ELEMENTS 16384 /* in one item that prepares X */
#define WORKER_WEIGHTS 131072  /* less work than reading these is not worth a thread */
#define MIN_SPLIT_ROWS 24      /* fewer would spend too long decoding panels */

struct kernel {
    problem problem;
    config config;
    const kernel_set *kernels;
    tile_kernel run_tile;
    int table_reach;
    expansion expansion;
};

nmm_status cpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made) {
    *made = malloc(sizeof **made);
    if (!*made) return NO_MEMORY("a kernel");
    const kernel_set *kernels = kernels_of(context);
    tile_kernels tiles = kernels->find_tile_kernels(&p->layout);
    tile_kernel run_tile = c->variant == VARIANT_STREAM ? tiles.stream : tiles.panels;
    **made = (kernel){*p, *c, kernels, run_tile, tiles.table_reach};
    if (p->layout.is_sparse) plan_expansion(&p->layout, &(*made)->expansion);
    return NMM_OK;
}

static bool has_gate(const kernel *k) { return operation_has(k->problem.operation, GATE_FLAGS); }

static size_t sums_bytes(const kernel *k, int64_t rows) {
    return has_gate(k) ? gate_sums_bytes(&k->problem, rows) : 0;
}

size_t cpu_workspace_bytes(const kernel *k, int64_t m) {
    const layout *l = &k->problem.layout;
    int64_t rows = smaller(m, SLAB_ROWS);
    size_t block_bytes = strip_bytes(l) + (l->has_offsets ? sizeof(float[BLOCK_CHUNKS]) : 0);
    return sums_bytes(k, rows) + (size_t)rows * (l->col_blocks * block_bytes + sizeof(float));
}

/* The items of one slab: first those that prepare X, then those that multiply. */
typedef struct schedule {
    const kernel *kernel;
    product product;
    int64_t prepare_rows, prepare_items;
    int64_t item_rows, item_blocks, items_across;
    atomic_llong prepared; /* items */
} schedule;

static void prepare_item(schedule *s, int64_t item) {
    int64_t first = item * s->prepare_rows;
    for (int64_t row = first; row < smaller(first + s->prepare_rows, s->product.y.rows); row++)
        s->kernel->kernels->prepare_row(&s->product, row);
    atomic_fetch_add_explicit(&s->prepared, 1, memory_order_release);
}

static void multiply_item(schedule *s, int64_t item) {
    /* Every earlier item is running or done, so this ends. Yielding lets one that lost its core
     * have this one. */
    while (atomic_load_explicit(&s->prepared, memory_order_acquire) < s->prepare_items)
        sched_yield();

    const product *p = &s->product;
    bool streams = s->kernel->config.variant == VARIANT_STREAM;
    int64_t tile_rows = streams ? STREAM_M : s->item_rows;
    int64_t first_m = item / s->items_across * s->item_rows;
    int64_t end_m = smaller(first_m + s->item_rows, p->y.rows);
    int64_t first_block = item % s->items_across * s->item_blocks;
    int blocks = (int)smaller(s->item_blocks, p->layout->row_blocks - first_block);
    for (int64_t m = first_m; m < end_m; m += tile_rows)
        s->kernel->run_tile(p, (tile){first_block, m, blocks, (int)smaller(tile_rows, end_m - m)});
}

static void run_item(void *argument, int64_t item, int worker) {
    (void)worker;
    schedule *s = argument;
    if (item < s->prepare_items) prepare_item(s, item);
    else multiply_item(s, item - s->prepare_items);
}

/* Items shrink where there would be too few to go round. No element's arithmetic depends on it. */
static void size_items(schedule *s, int64_t workers) {
    const config *c = &s->kernel->config;
    int64_t rows = s->product.y.rows, row_blocks = s->product.layout->row_blocks;
    int64_t wanted = workers > 1 ? 4 * workers : 1;
    s->item_blocks = larger(1, smaller(c->tile_n / BLOCK_ROWS, row_blocks / wanted));
    s->items_across = ceil_div(row_blocks, s->item_blocks);

    bool streams = c->variant == VARIANT_STREAM;
    int64_t parts = smaller(ceil_div(wanted, s->items_across), rows / MIN_SPLIT_ROWS);
    parts = larger(parts, streams ? 1 : ceil_div(rows, c->tile_m));
    s->item_rows = round_up(ceil_div(rows, parts), STREAM_M);
}

static view slab_of(view v, int64_t first, int64_t rows) {
    if (v.data) v.data = view_address(&v, first, 0);
    v.rows = rows;
    return v;
}

static operands slab_operands(operands o, int64_t first, int64_t rows) {
    o.x = slab_of(o.x, first, rows);
    o.y = slab_of(o.y, first, rows);
    EACH_ROLE(role)
        if (operand_rules[role].rows == AXIS_M)
            o.by_role[role] = slab_of(o.by_role[role], first, rows);
    return o;
}

static product slab_product(const kernel *k, const operands *o) {
    const layout *l = &k->problem.layout;
    uint8_t *strips = o->workspace + sums_bytes(k, o->y.rows);
    product p = {
        .layout = l,
        .weight = o->weight,
        .source = activation_steps(&k->problem.format, l, o->weight),
        .y = o->y,
        .strips = strips,
        .x_scales = (float *)(strips + o->y.rows * l->col_blocks * strip_bytes(l)),
        .table = {.unit = 1},
        .expansion = &k->expansion,
        .panel_cols = k->config.variant == VARIANT_PANELS ? k->config.tile_k : 0,
        .fixed_order = has_fixed_order(&k->problem) && !multiplies_integers(l),
    };
    p.x_sums = p.x_scales + o->y.rows;
    if (l->table_floats && multiplies_integers(l))
        p.table =
            round_table((const float *)(o->weight + l->table_at), l->table_floats, k->table_reach);
    EACH_ROLE(role) p.by_role[role] = o->by_role[role];
    p.by_role[NMM_ROW_SCALES] = row_scales_of(o, l);
    p.source.from = o->x;
    p.source.scales = p.by_role[NMM_X_SCALES];
    return p;
}

static nmm_status multiply_slab(nmm_context *context, const kernel *k, const operands *o) {
    const layout *l = &k->problem.layout;
    int64_t rows = o->y.rows, work = l->row_blocks * BLOCK_ROWS * l->k * ceil_div(rows, 2);
    int64_t workers = ceil_div(work, WORKER_WEIGHTS);
    if (workers > 1) workers = smaller(workers, parallel_threads(context));

    schedule s = {.kernel = k, .product = slab_product(k, o)};
    s.prepare_rows = ceil_div(PREPARE_ELEMENTS, l->k);
    s.prepare_items = ceil_div(rows, s.prepare_rows);
    size_items(&s, workers);
    int64_t items = s.items_across * ceil_div(rows, s.item_rows);
    workers = smaller(workers, larger(items, s.prepare_items));
    return parallel_run(context, (int)workers, s.prepare_items + items, run_item, &s);
}

static void gate_row(void *job, int64_t row, int worker) {
    (void)worker;
    for (int64_t col = 0; col < ((const gate_job *)job)->y.cols; col += 8)
        gate_octet(job, row, col);
}

/* Rows `first` to `end` of the operands, by one weight. */
static nmm_status multiply_rows(nmm_context *context, const kernel *k, const operands *o,
                                int64_t first, int64_t end) {
    for (; first < end; first += SLAB_ROWS) {
        operands slab = slab_operands(*o, first, smaller(SLAB_ROWS, end - first));
        gate_job job = {0};
        if (has_gate(k)) job = split_off_gate(&k->problem, &slab, o->workspace);
        TRY(multiply_slab(context, k, &slab));
        if (has_gate(k)) TRY(cpu_run_on_rows(context, &job.y, gate_row, &job));
    }
    return NMM_OK;
}

nmm_status cpu_launch(nmm_context *context, const kernel *k, const operands *o) {
    const layout *l = &k->problem.layout;
    if (!l->experts) return multiply_rows(context, k, o, 0, o->x.rows);
    const int32_t *ends = (const int32_t *)o->by_role[NMM_ENDS].data;
    int64_t done = 0;
    for (int e = 0; e < l->experts; e++) {
        int64_t end = smaller(larger(ends[e], done), o->x.rows);
        operands own = *o;
        own.weight += e * l->bytes;
        own.by_role[NMM_BIAS] = slab_of(o->by_role[NMM_BIAS], e, 1);
        TRY(multiply_rows(context, k, &own, done, end));
        done = end;
    }
    for (; done < o->y.rows && o->place == ON_ITS_OWN; done++)
        memset(view_address(&o->y, done, 0), 0, (size_t)(o->y.cols * dtype_bits(o->y.dtype) / 8));
    return NMM_OK;
}
