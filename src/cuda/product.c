/* The third step of a call: from a config to loaded kernels. */
#include "cuda/product.h"

#include <stdlib.h>

#include "core/check.h"
#include "core/gate.h"
#include "format/format.h"

static bool quantizes(const problem *p) {
    return p->layout.x_codes && dtype_is_float((int)p->x_dtype);
}

/* The order in which the decoder of the weight meets X's codes. */
static int code_form(const layout *l, int mma_dtype) {
    if (mma_dtype == DTYPE_I4) return CODES_FOR_INT4_MMA;
    if (l->x_codes && mma_dtype == DTYPE_F16)
        return l->is_sparse ? CODES_AS_F16 : CODES_FOR_F16_MMA;
    if (has_scaled_tables(l) && l->order == ORDER_HALVES) return CODES_FOR_HALVES;
    return l->by_quantize_x && l->order != ORDER_BYTES ? CODES_FOR_FOLDING : CODES_PLAIN;
}

rows_kind pass_kind(const problem *p, int mma_dtype) {
    bool floats = dtype_is_float((int)p->x_dtype);
    return (rows_kind){
        .from_dtype = (int)p->x_dtype,
        .to_dtype = mma_dtype,
        .x_codes = floats ? p->layout.x_codes : 0,
        .code_form = code_form(&p->layout, mma_dtype),
        .hadamard = floats ? p->format.hadamard : 0,
        .gathers = floats && p->format.has_perm,
        .scales_first = floats && p->format.has_smoothing,
        .block_scales = floats && x_scale_cols(&p->layout) > 1,
        .by_expert = floats && p->layout.experts &&
                     (p->format.has_perm || p->format.has_x_scale || p->format.has_smoothing),
    };
}

static nmm_status load_named(nmm_context *context, const problem *p, const geometry *g,
                             const char *name, int shared_bytes, void **function) {
    char recipe[RECIPE_BYTES];
    product_recipe(&gpu_of(context)->target, p, g, recipe);
    return load_function(context, recipe, name, shared_bytes, function);
}

static nmm_status load_product(nmm_context *context, const problem *p, const geometry *g,
                               void **function) {
    int all_shared = gpu_of(context)->target.shared_per_sm - SHARED_RESERVE;
    return load_named(context, p, g, "product", all_shared, function);
}

/* Few shapes need this second kernel, and the pass can do its work, so a bundle may lack it. */
static nmm_status load_fed_product(nmm_context *context, kernel *k) {
    const problem *p = &k->problem;
    geometry g = k->geometry;
    if (k->always_passes || p->layout.experts || dense_rows_are_aligned(p->x_dtype, p->format.k) ||
        p->format.k % FED_COLS || !fit_row_feeder(p, &g))
        return NMM_OK;
    nmm_status status = load_product(context, p, &g, &k->fed_product);
    return status == NMM_UNAVAILABLE ? NMM_OK : status;
}

static nmm_status load_kernels(nmm_context *context, kernel *k) {
    const problem *p = &k->problem;
    TRY(load_product(context, p, &k->geometry, &k->product));
    if (k->geometry.writer == WRITE_PARTIAL)
        TRY(load_named(context, p, &k->geometry, "reduce_split_k", 0, &k->reduce_split_k));
    if (k->geometry.gates_apart) {
        char recipe[RECIPE_BYTES];
        gate_recipe(&gpu_of(context)->target, p, recipe);
        TRY(load_function(context, recipe, "gate", 0, &k->gate));
    }
    rows_kind kind = pass_kind(p, k->geometry.mma_dtype);
    k->always_passes = kind.from_dtype != kind.to_dtype || kind.x_codes || kind.hadamard ||
                       kind.gathers || kind.code_form != CODES_PLAIN;
    if (!k->always_passes && p->aligned_x) return NMM_OK;
    TRY(load_fed_product(context, k));
    return load_rows_kernel(context, &kind, p->format.k, &k->pass);
}

nmm_status gpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made) {
    kernel *k = malloc(sizeof *k);
    if (!k) return NO_MEMORY("a kernel");
    const target *t = &gpu_of(context)->target;
    *k = (kernel){.problem = *p, .geometry = config_geometry(t, p, c), .sms = t->sms};
    nmm_status status = load_kernels(context, k);
    if (status == NMM_OK) *made = k;
    else free(k);
    return status;
}

static size_t take(size_t *used, int64_t bytes) {
    size_t at = *used;
    *used += (size_t)round_up(bytes, SECTION_ALIGNMENT);
    return at;
}

/* How many pass through the workspace: all of split-K's, or a tile for each CTA that takes turns.
 */
static int64_t partial_sums(const kernel *k, int64_t m) {
    const geometry *g = &k->geometry;
    const layout *l = &k->problem.layout;
    if (k->reduce_split_k) return m * l->n * g->split_k;
    if (g->range_turns == 1) return 0;
    int64_t tiles =
        (ceil_div(m, g->tiling.m) + l->experts) * ceil_div(l->row_blocks, g->tile_blocks);
    int64_t ctas = smaller(tiles, (int64_t)k->sms * g->tiling.ctas);
    return ctas * g->tiling.m * g->tile_blocks * BLOCK_ROWS;
}

workspace_map map_workspace(const kernel *k, int64_t m) {
    const problem *p = &k->problem;
    const geometry *g = &k->geometry;
    int bits = dtype_bits(g->mma_dtype);
    workspace_map map = {.x_cols = round_up(p->format.k, SWIZZLE_BYTES * 8 / bits)};
    map.x = take(&map.bytes, k->pass.function ? m * map.x_cols * bits / 8 : 0);
    map.x_scales = take(&map.bytes, quantizes(p) ? 4 * m * x_scale_cols(&p->layout) : 0);
    map.rotated = take(&map.bytes, (int64_t)rows_scratch_bytes(&k->pass, m));
    map.partial_sums = take(&map.bytes, 4 * partial_sums(k, m));
    map.gate_sums = take(&map.bytes, g->gates_apart ? (int64_t)gate_sums_bytes(p, m) : 0);
    if (map.bytes) map.bytes += SECTION_ALIGNMENT - NMM_ALIGNMENT; /* to align the start */
    return map;
}

size_t gpu_workspace_bytes(const kernel *k, int64_t m) { return map_workspace(k, m).bytes; }
