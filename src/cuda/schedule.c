#include "cuda/schedule.h"

#include "core/check.h"

/* Of weights, over all CTAs. A prefetch must end before the loads start, or they queue behind it.
 */
#define PREFETCH_KIB 2048            /* while a kernel sets itself up */
#define OVERLAPPED_PREFETCH_KIB 4096 /* while the product before it ends */
/* Loads beyond what keeps memory busy only let some CTAs starve the others. */
#define IN_FLIGHT_KIB 4096
#define FEWEST_IN_FLIGHT 3 /* stages */

/* Rows of blocks of an unaligned X, for one CTA. Beyond them a pass that aligns X takes less. */
#define MOST_FED_ROWS 1024

static bool feeds_x(const kernel *k, const tile_shares *tiles, const view *x) {
    const geometry *g = &k->geometry;
    if (!k->fed_product || view_is_aligned(x)) return false;
    int64_t rows = ceil_div(tiles->order.tiles, tiles->walkers) * smaller(x->rows, g->tiling.m) *
                   ceil_div(k->problem.layout.col_blocks, g->split_k);
    return row_alignment(x, 0) >= FED_COLS * dtype_bits(x->dtype) / 8 && rows <= MOST_FED_ROWS;
}

/* When a product starts beside the kernel before it. */
typedef enum start { AT_ONCE, AS_IT_ENDS, AFTER_IT } start;

/* CTAs that start early land wherever there is room, away from those that read the same operands.
 * That saves up to a microsecond, and costs a product that is bound by L2 up to 40% of its time. */
static start best_start(const layout *l, const schedule *s, int64_t m) {
    double products = (double)m * (double)l->n * (double)l->k;
    bool bytes = l->bits == 8, is_shallow = m <= 128 || l->k < (bytes ? 1280 : 4096);
    if (s->tiles.order.m_tiles == 1 || (is_shallow && products < (bytes ? 4e9 : 3e10)))
        return AT_ONCE;
    return bytes && products > 1e10 ? AFTER_IT : AS_IT_ENDS;
}

static void pace_weights(const kernel *k, int64_t prefetch_kib, schedule *s) {
    const geometry *g = &k->geometry;
    const tile_order *o = &s->tiles.order;
    int64_t across = smaller(s->tiles.walkers, o->tiles / o->m_tiles) * g->split_k;
    int64_t step_bytes = across * o->wide_blocks * k->problem.layout.block_bytes;
    s->prefetch_blocks = (int)(prefetch_kib * 1024 / step_bytes);
    int64_t enough = ceil_div(IN_FLIGHT_KIB * 1024L, step_bytes * g->stage_blocks);
    if (o->m_tiles > 1) s->prefetch_blocks = (int)smaller(s->prefetch_blocks, g->stage_blocks * 2L);
    else s->stages = (int)smaller(g->stages, larger(enough, FEWEST_IN_FLIGHT + g->defers_release));
}

/* CTAs that start beside the activation pass would pair up on the SMs that it leaves free. Where
 * each can have an SM, they ask for too much memory to share one. Larger clusters need to share. */
static int shared_bytes_for(const target *t, const geometry *g, const schedule *s) {
    int needed = g->ring_at + g->stages * g->stage_bytes + g->inbox_bytes + g->schedule_bytes;
    bool spreads = s->passes && overlaps_launches(t) && g->split_k <= 2 &&
                   s->tiles.walkers * g->split_k <= t->sms;
    return (int)larger(needed, spreads ? t->shared_per_sm / 2 : 0);
}

schedule make_schedule(const target *t, const kernel *k, const view *x) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    schedule s = {.tiles = l->experts ? share_stack_tiles(t, k->problem, g, x->rows)
                                      : share_tiles(t, l, g, x->rows),
                  .stages = g->stages};
    s.feeds_x = feeds_x(k, &s.tiles, x);
    s.passes = k->always_passes || !(s.feeds_x || view_is_aligned(x));
    s.shared_bytes = shared_bytes_for(t, g, &s);
    bool asked = operation_has(k->problem.operation, NMM_OVERLAP);
    start when = best_start(l, &s, x->rows);
    s.overlaps = s.passes ? when != AFTER_IT : asked && when == AT_ONCE;
    s.pass = (rows_timing){.overlaps = asked, .starts_product = when == AT_ONCE};
    pace_weights(k, s.overlaps && !s.passes ? OVERLAPPED_PREFETCH_KIB : PREFETCH_KIB, &s);
    return s;
}
