/* The cases of a trial, from its config's tile edges. */
#include "core/check.h"
#include "format/format.h"
#include "verify/tester.h"

/* Three times round the deepest ring of stages that a kernel keeps. */
#define LONG_K_TILES 50
#define LONGEST_K 16384
#define SPLIT_K 2048 /* from which a GPU has turns of both kinds under NMM_BATCH_INVARIANT */

nmm_status parse_rounding_k(const char *scheme, int64_t n, int64_t k, nmm_format *format) {
    TRY(nmm_format_parse(scheme, n, MAX_HADAMARD, NMM_BF16, format));
    format->k = format->hadamard ? round_up(k, format->hadamard) : k;
    return NMM_OK;
}

nmm_status list_every_config(nmm_context *device, const nmm_problem *given, uint32_t flags,
                             config_list *list) {
    problem p;
    TRY(check_problem(given, &(nmm_plan_options){.flags = flags}, &p));
    list->count = 0;
    device->backend->list_configs(device, &p, list);
    return NMM_OK;
}

product_case draw_case(generator *g, const trial *t, shape size) {
    product_case c = {.shape = size};
    c.x_place = (placement)random_below(g, PLACEMENTS);
    c.y_place = (placement)random_below(g, OUTPUT_PLACEMENTS);
    c.others_place = (placement)random_below(g, PLACEMENTS);
    EACH_ROLE(role) {
        c.dtypes[role] = (nmm_dtype)random_below(g, NMM_BF16 + 1);
        /* Most cases must still read the weight's own scales. */
        if (operand_rules[role].occasion == IF_SCALED_BY_ROWS && random_below(g, 3))
            c.dtypes[role] = NMM_DTYPE_NONE;
    }
    /* Halves of whole blocks, as most layers have, take another way on a GPU. */
    if (t->flags & NMM_GATED) c.shape.n = round_up(size.n, random_below(g, 4) ? 2 * BLOCK_ROWS : 2);
    c.perm = random_below(g, 4) == 0;
    c.odd_rows = random_below(g, 4) == 0;
    nmm_format format;
    if (parse_rounding_k(t->scheme, size.n, size.k, &format) != NMM_OK) return c;
    c.shape.k = format.k;
    const family *f = family_of(format.family);
    c.stored_x_scale = f->x_codes && !f->x_group && random_below(g, 3) == 0;
    c.stored_x_scale = c.stored_x_scale && !(t->flags & NMM_QUANTIZE_X_FP8);
    c.smoothing = f->x_codes && !c.perm && random_below(g, 4) == 0;
    return c;
}

/* The path that real layers take: no operand needs copying, and stores can be wide. */
static product_case aligned(product_case c) {
    c.x_place = c.x_place == CONTIGUOUS && c.shape.k % 32 == 0 ? CONTIGUOUS : PADDED_ROWS;
    c.y_place = c.y_place == CONTIGUOUS ? CONTIGUOUS : PADDED_ROWS;
    c.perm = false;
    return c;
}

product_case with_dense_x(product_case c) {
    c.x_place = CONTIGUOUS;
    c.perm = false;
    return c;
}

/* Rows of X that start on multiples of four elements, but not of 16 bytes. */
static product_case ragged(generator *g, const trial *t, shape size) {
    size.k += 4;
    return with_dense_x(draw_case(g, t, size));
}

static product_case styled(product_case c, value_style style) {
    c.style = style;
    if (style != IDENTITY_X && style != FAR_RANGES) return c;
    c.dtypes[NMM_BIAS] = NMM_DTYPE_NONE;
    c.odd_rows = false;
    return c;
}

/* Whether an identity X must give the dequantized weights, rounded to its own dtype. Under
 * quantize_x it shows how far each one has moved. */
static bool returns_weights(const trial *t, bool on_gpu) {
    nmm_format format;
    if (t->flags & (operand_flags() | GATE_FLAGS)) return false;
    if (t->flags & QUANTIZE_X_FLAGS) return is_floating(t->x_dtype);
    if (parse_rounding_k(t->scheme, 1, 1, &format) != NMM_OK) return false;
    if (family_of(format.family)->x_codes || format.hadamard || t->x_dtype != t->y_dtype)
        return false;
    return t->x_dtype == NMM_F32 ? !on_gpu : !has_fixed_table(&format);
}

/* A GPU's blocks are persistent, and each must come to several tiles. Small ones share an SM. */
static shape many_tiles(const config *c, int processors) {
    int64_t tiles = (c->tile_m * c->tile_n >= 16384 ? 3 : 8) * processors / c->split_k + 1;
    int64_t across = (int64_t)ceil(sqrt((double)tiles * c->tile_m / c->tile_n));
    return (shape){ceil_div(tiles, across) * c->tile_m + 3, across * c->tile_n + 8,
                   (int64_t)(c->split_k + 1) * c->tile_k};
}

/* Half as wide again as one round of tiles, or less, so that a GPU narrows some of them. */
static shape uneven_rounds(const config *c, int processors) {
    return (shape){c->tile_m + 3, ceil_div(processors, 2) * (c->tile_n + BLOCK_ROWS) - 8,
                   2 * (int64_t)c->tile_k};
}

static int cases_at_edges(const trial *t, nmm_context *device, product_case cases[MAX_CASES]) {
    generator g = {t->seed};
    int64_t m = t->config.tile_m, n = t->config.tile_n, k = t->config.tile_k;
    int64_t split = t->config.split_k, long_k = smaller(LONG_K_TILES * k * split, LONGEST_K);
    int count = 0;
    cases[count++] = styled(aligned(draw_case(&g, t, (shape){m, n, k * split})), SMALL_INTEGERS);
    cases[count++] = aligned(draw_case(&g, t, (shape){m + 1, n + 8, k * (2 * split + 1) + 32}));
    cases[count++] =
        draw_case(&g, t, (shape){larger(m - 1, 1), larger(n - 1, 1), larger(k - 1, 1)});
    cases[count++] = draw_case(&g, t, (shape){m + 1, n + 1, k * split + 1});
    cases[count++] = draw_case(&g, t, (shape){1, 1, 1});
    /* Fewer blocks of K than parts to split it into. */
    cases[count++] = aligned(draw_case(&g, t, (shape){1, 2 * n + 24, k * larger(split - 1, 1)}));
    cases[count++] = aligned(draw_case(&g, t, (shape){m / 2 + 1, n / 2 + 8, long_k + 64}));
    shape any = {1 + random_below(&g, 2 * m + 3), 1 + random_below(&g, 2 * n + 70),
                 1 + random_below(&g, k * (split + 2))};
    cases[count++] = styled(draw_case(&g, t, any), SMALL_INTEGERS);
    if (returns_weights(t, is_gpu(device)))
        cases[count++] = styled(draw_case(&g, t, (shape){288, 72, 288}), IDENTITY_X);
    shape far = {larger(m / 2, 16), n + 72, k * split + 32};
    value_style spread_out =
        t->flags & GATE_FLAGS ? ANY_VALUES : FAR_RANGES; /* fp32 must hold it */
    cases[count++] = styled(draw_case(&g, t, far), spread_out);
    if (t->flags & QUANTIZE_X_FLAGS)
        cases[count++] =
            styled(draw_case(&g, t, (shape){9, 72, 5 * BLOCK_COLS + 32}), UNEVEN_SCALES);
    nmm_device_info info;
    if (!is_gpu(device) || nmm_context_describe(device, &info) != NMM_OK) return count;
    product_case many = aligned(draw_case(&g, t, many_tiles(&t->config, info.processors)));
    cases[count++] = styled(many, t->seed % 2 ? spread_out : ANY_VALUES);
    shape uneven = uneven_rounds(&t->config, info.processors);
    if (n > BLOCK_ROWS && split == 1) cases[count++] = draw_case(&g, t, uneven);
    cases[count++] = ragged(&g, t, split == 1 ? uneven : (shape){m + 3, n + 4, k * split});
    cases[count++] = ragged(&g, t, (shape){5, n / 2 + 4, long_k});
    return count;
}

int derive_cases(const trial *t, nmm_context *device, product_case cases[MAX_CASES]) {
    int count = cases_at_edges(t, device, cases);
    if (!(t->flags & NMM_BATCH_INVARIANT) || !is_gpu(device)) return count;
    for (int i = 0; i < count; i++) {
        shape *size = &cases[i].shape, longer = {size->m, size->n, size->k + SPLIT_K};
        bool wanted = size->k < SPLIT_K && (i % 2 || !config_serves(device, t, *size));
        if (wanted && config_serves(device, t, longer)) *size = longer;
    }
    return count;
}
