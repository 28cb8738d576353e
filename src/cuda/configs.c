#include "cuda/configs.h"

#include <math.h>

#include "base/error.h"
#include "base/text.h"
#include "cuda/invariance.h"

/* A variant tells a tiling's kernels apart: by where the gate runs, by both kinds of turns, and by
 * where the table lies. */
#define VARIANTS_PER_ROW 16

/* path, rows, strips, warpgroups along N and along K, CTAs on an SM, most split-K */
static const tiling tilings[] = {
    {PATH_MMA, 8, 1, 1, 1, 4, 4},      {PATH_MMA, 8, 1, 1, 2, 2, 4},
    {PATH_MMA, 8, 1, 1, 4, 1, 2},      {PATH_MMA, 8, 2, 1, 1, 4, 1},
    {PATH_MMA, 8, 2, 1, 2, 2, 4},      {PATH_MMA, 8, 2, 1, 4, 1, 2},
    {PATH_MMA, 16, 1, 1, 1, 4, 2},     {PATH_MMA, 16, 1, 1, 2, 2, 4},
    {PATH_MMA, 16, 1, 1, 4, 1, 2},     {PATH_WGMMA, 8, 1, 1, 2, 2, 4},
    {PATH_WGMMA, 8, 1, 1, 3, 1, 2},    {PATH_WGMMA, 8, 1, 1, 4, 1, 2},
    {PATH_WGMMA, 16, 1, 1, 2, 2, 2},   {PATH_WGMMA, 16, 1, 1, 3, 1, 2},
    {PATH_WGMMA, 16, 1, 1, 4, 1, 2},   {PATH_WGMMA, 32, 1, 1, 2, 2, 2},
    {PATH_WGMMA, 32, 1, 1, 3, 1, 2},   {PATH_WGMMA, 32, 1, 1, 4, 1, 2},
    {PATH_WGMMA, 32, 1, 2, 1, 2, 2},   {PATH_WGMMA, 48, 1, 1, 2, 1, 2},
    {PATH_WGMMA, 64, 1, 1, 1, 2, 2},   {PATH_WGMMA, 64, 1, 1, 2, 1, 4},
    {PATH_WGMMA, 64, 1, 1, 3, 1, 2},   {PATH_WGMMA, 64, 1, 2, 1, 2, 1},
    {PATH_WGMMA, 64, 1, 2, 2, 1, 2},   {PATH_WGMMA, 64, 1, 3, 1, 1, 2},
    {PATH_WGMMA, 64, 1, 4, 1, 1, 2},   {PATH_WGMMA, 80, 1, 2, 1, 1, 2},
    {PATH_WGMMA, 96, 1, 1, 2, 1, 2},   {PATH_WGMMA, 96, 1, 2, 1, 1, 2},
    {PATH_WGMMA, 96, 1, 3, 1, 1, 1},   {PATH_WGMMA, 112, 2, 2, 1, 1, 1},
    {PATH_WGMMA, 128, 1, 1, 1, 1, 2},  {PATH_WGMMA, 128, 1, 1, 1, 2, 1},
    {PATH_WGMMA, 128, 1, 1, 2, 1, 1},  {PATH_WGMMA, 128, 1, 2, 1, 1, 2},
    {PATH_WGMMA, 128, 1, 3, 1, 1, 2},  {PATH_WGMMA, 128, 2, 2, 1, 1, 1},
    {PATH_WGMMA, 160, 1, 2, 1, 1, 1},  {PATH_WGMMA, 160, 1, 3, 1, 1, 1},
    {PATH_WGMMA, 192, 1, 2, 1, 1, 1},  {PATH_WGMMA, 192, 1, 3, 1, 1, 1},
    {PATH_WGMMA, 256, 1, 2, 1, 1, 1},  {PATH_AMPERE, 8, 1, 1, 1, 2, 4},
    {PATH_AMPERE, 8, 1, 1, 2, 2, 4},   {PATH_AMPERE, 8, 1, 1, 4, 1, 2},
    {PATH_AMPERE, 8, 2, 1, 2, 2, 4},   {PATH_AMPERE, 16, 1, 1, 1, 2, 4},
    {PATH_AMPERE, 16, 1, 1, 2, 2, 4},  {PATH_AMPERE, 16, 1, 1, 4, 1, 2},
    {PATH_AMPERE, 16, 2, 1, 2, 1, 4},  {PATH_AMPERE, 32, 1, 1, 2, 1, 2},
    {PATH_AMPERE, 32, 2, 1, 2, 1, 4},  {PATH_AMPERE, 64, 1, 1, 2, 1, 2},
    {PATH_AMPERE, 64, 1, 2, 1, 1, 2},  {PATH_AMPERE, 64, 2, 2, 1, 1, 4},
    {PATH_AMPERE, 128, 1, 2, 1, 1, 1},
};

/* For a fixed order of one chain. Elsewhere, warpgroups that share K beat them. */
static const tiling fixed_order_tilings[] = {
    {PATH_WGMMA, 8, 1, 1, 1, 4, 2},   {PATH_WGMMA, 16, 1, 1, 1, 4, 2},
    {PATH_WGMMA, 32, 1, 1, 1, 3, 2},  {PATH_WGMMA, 48, 1, 1, 1, 2, 2},
    {PATH_AMPERE, 32, 1, 1, 1, 2, 2},
};

/* For a gate, which two strips can apply themselves, and for a stack, whose tiles are many. */
static const tiling two_strip_tilings[] = {
    {PATH_MMA, 16, 2, 1, 2, 2, 2},   {PATH_MMA, 16, 2, 1, 4, 1, 2},
    {PATH_WGMMA, 8, 2, 1, 2, 2, 4},  {PATH_WGMMA, 8, 2, 1, 4, 1, 2},
    {PATH_WGMMA, 16, 2, 1, 1, 3, 2}, {PATH_WGMMA, 16, 2, 1, 2, 1, 2},
    {PATH_WGMMA, 16, 2, 1, 3, 1, 2}, {PATH_WGMMA, 32, 2, 1, 1, 2, 2},
    {PATH_WGMMA, 32, 2, 1, 2, 1, 2}, {PATH_WGMMA, 32, 2, 1, 3, 1, 2},
    {PATH_WGMMA, 48, 2, 1, 2, 1, 2}, {PATH_WGMMA, 48, 2, 2, 1, 1, 1},
    {PATH_WGMMA, 64, 2, 1, 2, 1, 2}, {PATH_WGMMA, 64, 2, 2, 1, 1, 2},
    {PATH_WGMMA, 64, 2, 3, 1, 1, 1}, {PATH_WGMMA, 96, 2, 2, 1, 1, 1},
    {PATH_WGMMA, 64, 2, 1, 1, 2, 1},
};

#define FIRST_TWO_STRIP_ROW (COUNT_OF(tilings) + COUNT_OF(fixed_order_tilings))

static const tiling *tiling_at(int row) {
    if (row >= FIRST_TWO_STRIP_ROW) return &two_strip_tilings[row - FIRST_TWO_STRIP_ROW];
    return row < COUNT_OF(tilings) ? &tilings[row] : &fixed_order_tilings[row - COUNT_OF(tilings)];
}

static bool row_applies(const problem *p, int row) {
    if (row >= FIRST_TWO_STRIP_ROW)
        return p->layout.experts || operation_has(p->operation, NMM_GATED);
    return row < COUNT_OF(tilings) || has_fixed_order(p);
}

static bool path_applies(const target *t, const problem *p, kernel_path path) {
    if (p->layout.by_quantize_x && dtype_is_float(mma_dtype_of(t, p))) return false;
    if (!is_hopper(t)) return path == PATH_AMPERE;
    /* Hopper's mma.sync emulates fp8. */
    return path == PATH_WGMMA || (path == PATH_MMA && mma_dtype_of(t, p) != DTYPE_E4M3);
}

static int64_t typical_tiles(const problem *p, const geometry *g) {
    workload w = workload_of(p);
    return w.weights * ceil_div(w.m, g->tiling.m) * ceil_div(p->layout.row_blocks, g->tile_blocks);
}

static bool suits(const target *t, const problem *p, const geometry *g) {
    int64_t m = workload_of(p).m, tile_m = g->tiling.m, m_tiles = ceil_div(m, tile_m);
    int64_t tiles = typical_tiles(p, g);
    bool crowded = tiles * g->split_k > 4 * (int64_t)t->sms;
    if (p->layout.experts) crowded = tiles * g->split_k > 2 * (int64_t)t->sms;
    if (g->split_k > 1 && (crowded || p->layout.col_blocks < g->split_k * (int64_t)g->stage_blocks))
        return false;
    if (tile_m >= 2 * larger(m, 8)) return false;
    if (m_tiles == 1 || tile_m >= 128) return true;
    /* Most experts have far fewer rows than `m`. */
    if (p->layout.experts) return m_tiles == 2 || tile_m >= 96 || (tile_m >= 64 && !is_hopper(t));
    /* Short tiles decode each weight more often, which pays only where tall ones are too few. */
    return tile_m >= 64 ? !crowded || !is_hopper(t) : tiles <= 2 * (int64_t)t->sms && m_tiles <= 10;
}

static void add_config(const target *t, const problem *p, int row, int split_k, bool register_table,
                       config_list *list) {
    static const char *const paths[] = {"wgmma", "mma", "async"};
    geometry g;
    if (has_fixed_order(p) && !keeps_order(t, p, tiling_at(row), split_k)) return;
    /* The second kernel of such a split would not know a row's expert. */
    if (p->layout.experts && split_k > 1 && tiling_at(row)->path == PATH_AMPERE) return;
    if (list->count == MAX_CONFIGS ||
        !fit_geometry(t, p, *tiling_at(row), split_k, register_table, &g))
        return;
    config *c = &list->items[list->count++];
    *c = (config){.tile_m = g.tiling.m,
                  .tile_n = g.tile_blocks * BLOCK_ROWS,
                  .tile_k = g.stage_blocks * BLOCK_COLS,
                  .split_k = split_k,
                  .suits_m = suits(t, p, &g),
                  .variant = VARIANTS_PER_ROW * row + 8 * g.gates_apart + 4 * (g.chain_turns > 1) +
                             2 * (g.range_turns > 1) + register_table};
    text name = text_in(c->name, sizeof c->name);
    append(&name, "%s-m%d-n%d-g%dx%d-c%d-k%d%s", paths[g.tiling.path], c->tile_m, c->tile_n,
           g.tiling.warpgroups_n, g.tiling.warpgroups_k, g.tiling.ctas, split_k,
           register_table ? "-regs" : "");
}

void list_target_configs(const target *t, const problem *p, config_list *list) {
    const layout *l = &p->layout;
    list->count = 0;
    for (int row = 0; row < FIRST_TWO_STRIP_ROW + COUNT_OF(two_strip_tilings); row++) {
        const tiling *s = tiling_at(row);
        if (!row_applies(p, row) || !path_applies(t, p, s->path)) continue;
        /* Up to 8 entries, registers always win. With 16, only where they make room for a tile. */
        bool has_table = l->values == VALUES_TABLE && !has_scaled_tables(l);
        bool in_registers = has_table && (l->bits < 4 || s->m >= 96);
        bool without = !has_table || l->bits == 4;
        for (int regs = !without; regs <= in_registers; regs++)
            for (int split_k = 1; split_k <= smaller(s->max_split_k, MAX_SPLIT_K); split_k *= 2)
                add_config(t, p, row, split_k, regs, list);
    }
}

geometry config_geometry(const target *t, const problem *p, const config *c) {
    geometry g;
    (void)fit_geometry(t, p, *tiling_at(c->variant / VARIANTS_PER_ROW), c->split_k, c->variant % 2,
                       &g);
    return g;
}

/* A rough count of one SM's cycles. The constants are an H100's, but only their ratios matter. */
static double estimate_cycles(const target *t, const problem *p, const geometry *g) {
    const layout *l = &p->layout;
    const tiling *s = &g->tiling;
    double x_bits = dtype_bits(g->mma_dtype);
    double multiply = g->tile_blocks * s->m * x_bits / (l->is_sparse ? 8 : 4);
    double decode = g->tile_blocks * (g->decoder == DECODE_DIRECT ? 40.0 : 130.0);
    double load = g->tile_blocks * l->block_bytes / 28.0 + s->m * x_bits / 3;
    /* Work of different kinds overlaps only as far as several warpgroups share the SM. */
    double slowest = fmax(fmax(multiply, decode), load), all = multiply + decode + load;
    double block = slowest + (all - slowest) / (s->warpgroups_n * s->warpgroups_k * s->ctas + 1);
    int64_t tiles = typical_tiles(p, g) * g->split_k;
    int64_t waves = ceil_div(tiles, t->sms);
    /* A warpgroup that scales its sums waits for each block, unless another fills the time. */
    if (s->path == PATH_WGMMA && scales_sums(g))
        block = fmax(block, 590.0 / (double)(s->warpgroups_k * smaller(waves, s->ctas)));
    double tile = block * (double)ceil_div(l->col_blocks, g->split_k) + 4.0 * s->m * g->tile_blocks;
    /* A launch, and the sums' way to memory and back. */
    double gate = g->gates_apart ? 3000 + (double)p->m * (double)l->n * 0.7 / t->sms : 0;
    /* Between two tiles a CTA waits, unless others share its SM. */
    tile += 1200.0 / (double)smaller(waves, s->ctas);
    return (double)waves * tile + 1500.0 * (g->split_k - 1) + gate;
}

int cheapest_config(const target *t, const problem *p, const config_list *list) {
    int best = 0;
    double least = INFINITY;
    for (int i = 0; i < list->count; i++) {
        geometry g = config_geometry(t, p, &list->items[i]);
        double cycles = estimate_cycles(t, p, &g);
        if (list->items[i].suits_m && cycles < least) best = i, least = cycles;
    }
    return best;
}
