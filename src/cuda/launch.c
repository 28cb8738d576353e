/* The last step of a call. It only queues kernels. */
#include "core/activations.h"
#include "core/check.h"
#include "core/gate.h"
#include "cuda/invariance.h"
#include "cuda/schedule.h"
#include "format/format.h"

#define MAX_MAP_STRIDE ((int64_t)1 << 40) /* bytes */
#define FEWEST_MISSING_ROWS 8             /* of a tile, from which a box of its own is faster */
#define REDUCE_THREADS 128
#define MAX_GRID_Y 65535

static routing routing_of(const layout *l, const operands *o) {
    return (routing){(const int32_t *)o->by_role[NMM_ENDS].data, l->bytes, l->experts};
}

/* Runs the activation pass, and puts its results in place of X and its scales. */
static nmm_status run_pass(const gpu *g, const kernel *k, const workspace_map *map,
                           rows_timing timing, operands *o) {
    const problem *p = &k->problem;
    rows_job job = activation_steps(&p->format, &p->layout, o->weight);
    job.routing = routing_of(&p->layout, o);
    job.from = o->x;
    job.to = o->x =
        dense_view(o->workspace + map->x, k->geometry.mma_dtype, o->x.rows, map->x_cols);
    /* Column by column, as the product reads them. */
    view scales = {
        o->workspace + map->x_scales, o->x.rows, x_scale_cols(&p->layout), 1, o->x.rows, NMM_F32};
    if (job.x_codes && dtype_is_float(job.from.dtype))
        job.scales = o->by_role[NMM_X_SCALES] = scales;
    return launch_rows(g, &k->pass, &job, o->workspace + map->rotated, timing, o->stream);
}

static view as_bytes(view v) {
    int bits = dtype_bits(v.dtype);
    return (view){v.data, v.rows, v.cols * bits / 8, v.row_stride * bits / 8, 1, NMM_U8};
}

static side_array as_side_array(const view *v) {
    uint64_t size = (uint64_t)dtype_bits(v->dtype) / 8;
    return (side_array){v->data, (uint64_t)v->row_stride * size, (uint64_t)v->col_stride * size,
                        v->dtype};
}

static nmm_status encode_map(tensor_map *map, int type, uint32_t rank, void *data,
                             const uint64_t *sizes, const uint64_t *strides, const uint32_t *box) {
    const uint32_t ones[] = {1, 1, 1};
    return driver_status(driver.encode_map(map, type, rank, data, sizes, strides, box, ones, 0,
                                           MAP_SWIZZLE_128, MAP_PROMOTE_256, 0),
                         "describing an operand to TMA");
}

static nmm_status map_rows(const view *x, bool whole, int rows, int swizzle_tiles,
                           tensor_map *map) {
    uint64_t bytes = (uint64_t)x->cols;
    uint64_t sizes[] = {whole ? SWIZZLE_BYTES : bytes, (uint64_t)x->rows,
                        whole ? bytes / SWIZZLE_BYTES : 1};
    uint64_t strides[] = {(uint64_t)x->row_stride, SWIZZLE_BYTES};
    uint32_t box[] = {SWIZZLE_BYTES, (uint32_t)rows, whole ? (uint32_t)swizzle_tiles : 1};
    return encode_map(map, MAP_BYTES, 3, x->data, sizes, strides, box);
}

static nmm_status map_activations(const geometry *g, const product_arguments *p, input_maps *maps) {
    if (p->short_m < p->m) TRY(map_rows(&p->x, false, p->m - p->short_m, 1, &maps->of_short_tile));
    if (!p->short_m) return NMM_OK;
    return map_rows(&p->x, in_whole_swizzle_tiles(&p->x), g->tiling.m, g->stage_swizzle_tiles,
                    &maps->of_tiles);
}

/* See input_maps. Only the device knows where a stack's tiles start. */
static int64_t short_m_of(const layout *l, const geometry *g, int64_t m) {
    int64_t missing = round_up(m, g->tiling.m) - m;
    return l->experts || missing < FEWEST_MISSING_ROWS ? m : m + missing - g->tiling.m;
}

/* TMA stores whole pieces of 16 bytes. */
static bool has_output_map(const geometry *g, const view *v) {
    return writes_by_tma(g) && view_is_aligned(v) && v->cols % 8 == 0 &&
           2 * v->row_stride < MAX_MAP_STRIDE;
}

static bool has_residual_map(const geometry *g, const operands *o) {
    const view *r = &o->by_role[NMM_RESIDUAL];
    return r->data && r->dtype == o->y.dtype && r->row_stride >= r->cols && has_output_map(g, r);
}

static nmm_status map_output(const geometry *g, const view *y, tensor_map *map) {
    uint64_t sizes[] = {(uint64_t)y->cols, (uint64_t)y->rows};
    uint64_t strides[] = {2 * (uint64_t)y->row_stride};
    uint32_t box[] = {BLOCK_ROWS, (uint32_t)g->tiling.m};
    return encode_map(map, MAP_16_BITS, 2, y->data, sizes, strides, box);
}

static int early_ends(const schedule *s, const operands *o) {
    /* A pass lets the product start only after its own wait. */
    if (s->passes || o->place == SECOND_OF_MIXTURE) return ENDS_FINAL;
    return s->overlaps && o->place == ON_ITS_OWN ? ENDS_LIKELY : ENDS_STALE;
}

_Static_assert(ROLES <= MAX_ROLES, "the kernel's arguments have room for every role");

static product_arguments arguments_for(const kernel *k, const schedule *s, const operands *o) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    int alignment = has_fixed_order(&k->problem) ? RANGE_ALIGNMENT : g->k_blocks_per_warpgroup;
    product_arguments p = {
        .weight = {o->weight, row_scales_of(o, l).data, o->weight + l->max_scales_at,
                   (const float *)(o->weight + l->table_at)},
        .x = as_bytes(o->x),
        .y = o->y,
        .m = (int)o->x.rows,
        .n = (int)l->n,
        .short_m = (int)short_m_of(l, g, o->x.rows),
        .order = s->tiles.order,
        .row_blocks = (int)l->row_blocks,
        .col_blocks = (int)l->col_blocks,
        .split_k = g->split_k,
        .split_blocks =
            (int)round_up(ceil_div(l->col_blocks, (int64_t)g->split_k * g->range_turns), alignment),
        .owned_acc_fragments = g->owned_acc_fragments,
        .stages = s->stages,
        .prefetch_blocks = s->prefetch_blocks,
        .y_has_map = has_output_map(g, &o->y),
        .residual_has_map = has_residual_map(g, o),
        .y_takes_pairs =
            (uintptr_t)o->y.data % 4 == 0 && o->y.row_stride % 2 == 0 && o->y.cols % 2 == 0,
        .gate = gate_terms_of(o),
    };
    if (l->experts) {
        p.routing = routing_of(l, o);
        p.tiles_across = divisor_of(ceil_div(l->row_blocks, g->tile_blocks));
        p.schedule_at = g->ring_at + g->stages * g->stage_bytes + g->inbox_bytes;
        p.early_ends = early_ends(s, o);
        p.zeroes_rest = o->place == ON_ITS_OWN;
    }
    EACH_ROLE(role) p.by_role[role] = as_side_array(&o->by_role[role]);
    return p;
}

static nmm_status run_product(const gpu *device, const kernel *k, const schedule *s,
                              product_arguments *p, const operands *o) {
    const geometry *g = &k->geometry;
    input_maps x_maps = {0};
    tensor_map y_maps[2] = {{{0}}};
    if (g->tiling.path != PATH_AMPERE && !s->feeds_x) TRY(map_activations(g, p, &x_maps));
    if (p->y_has_map) TRY(map_output(g, &p->y, &y_maps[0]));
    if (p->residual_has_map) TRY(map_output(g, &o->by_role[NMM_RESIDUAL], &y_maps[1]));
    launch_shape shape = {.grid_x = s->tiles.walkers,
                          .grid_y = g->split_k,
                          .threads = g->threads + (s->feeds_x ? WARPGROUP_THREADS : 0),
                          .shared_bytes = s->shared_bytes,
                          .clustered = g->writer == WRITE_CLUSTER,
                          .overlaps = s->overlaps};
    void *arguments[] = {p, &x_maps, y_maps};
    TRY(launch_function(device, s->feeds_x ? k->fed_product : k->product, shape, arguments,
                        o->stream));
    if (!k->reduce_split_k) return NMM_OK;
    shape = (launch_shape){.grid_x = ceil_div(p->n, REDUCE_THREADS),
                           .grid_y = smaller(p->m, MAX_GRID_Y),
                           .threads = REDUCE_THREADS,
                           .overlaps = true};
    return launch_function(device, k->reduce_split_k, shape, arguments, o->stream);
}

static nmm_status run_kernels(const gpu *g, const kernel *k, operands o) {
    workspace_map map = map_workspace(k, o.x.rows);
    if (map.bytes) o.workspace += -(uintptr_t)o.workspace % SECTION_ALIGNMENT;
    schedule s = make_schedule(&g->target, k, &o.x);
    if (s.passes) TRY(run_pass(g, k, &map, s.pass, &o));
    gate_job gate = {0};
    if (k->gate) gate = split_off_gate(&k->problem, &o, o.workspace + map.gate_sums);
    product_arguments arguments = arguments_for(k, &s, &o);
    if (map.bytes) arguments.partial_sums = (uint32_t *)(o.workspace + map.partial_sums);
    TRY(run_product(g, k, &s, &arguments, &o));
    if (!k->gate) return NMM_OK;
    return launch_function(g, k->gate, octet_grid(g, &gate.y), (void *[]){&gate}, o.stream);
}

nmm_status gpu_launch(nmm_context *context, const kernel *k, const operands *o) {
    visit v;
    TRY(enter_gpu(gpu_of(context), &v));
    return leave_gpu(&v, run_kernels(gpu_of(context), k, *o));
}
