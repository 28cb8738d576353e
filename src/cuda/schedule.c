#include "cuda/schedule.h"

/* Of weights, over all CTAs. A prefetch must end before the loads start, or they queue behind it.
 */
#define PREFETCH_KIB 2048            /* while a kernel sets itself up */
#define OVERLAPPED_PREFETCH_KIB 4096 /* while the product before it ends */
/* Loads beyond what keeps memory busy only let some CTAs starve the others. */
#define IN_FLIGHT_KIB 4096
#define FEWEST_IN_FLIGHT 3 /* stages */

/* CTAs that start early land wherever there is room, away from those that read the same operands.
 * That costs a product that is bound by L2 up to a quarter of its time, and saves it a microsecond.
 */
static bool gains_by_starting_early(const layout *l, const schedule *s, int64_t m) {
    double products = (double)m * (double)l->n * (double)l->k;
    return s->tiles.order.m_tiles == 1 || products < (l->bits == 8 ? 4e9 : 3e10);
}

static void pace_weights(const kernel *k, int64_t prefetch_kib, schedule *s) {
    const geometry *g = &k->geometry;
    const tile_order *o = &s->tiles.order;
    int64_t across = smaller(s->tiles.walkers, o->tiles / o->m_tiles) * g->parts;
    int64_t step_bytes = across * o->wide_blocks * k->problem.layout.block_bytes;
    s->prefetch_blocks = (int)(prefetch_kib * 1024 / step_bytes);
    int64_t enough = ceil_div(IN_FLIGHT_KIB * 1024L, step_bytes * g->stage_blocks);
    if (o->m_tiles > 1) s->prefetch_blocks = (int)smaller(s->prefetch_blocks, g->stage_blocks * 2L);
    else s->stages = (int)smaller(g->stages, larger(enough, FEWEST_IN_FLIGHT + g->lags));
}

/* CTAs that start beside the activation pass would pair up on the SMs that it leaves free. Where
 * each can have an SM, they ask for too much memory to share one. Larger clusters need to share. */
static int shared_bytes_for(const target *t, const geometry *g, const schedule *s, bool passes) {
    int needed = g->ring_at + g->stages * g->stage_bytes + g->inbox_bytes;
    bool spreads =
        passes && overlaps_launches(t) && g->parts <= 2 && s->tiles.walkers * g->parts <= t->sms;
    return (int)larger(needed, spreads ? t->shared_per_sm / 2 : 0);
}

schedule make_schedule(const target *t, const kernel *k, int64_t m, bool passes) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    schedule s = {.tiles = share_tiles(t, l, g, m), .stages = g->stages};
    s.shared_bytes = shared_bytes_for(t, g, &s, passes);
    bool asked = k->problem.flags & NMM_OVERLAP, early = gains_by_starting_early(l, &s, m);
    s.overlaps = passes || (asked && early);
    s.pass = (rows_timing){.overlaps = asked, .starts_product = early};
    pace_weights(k, s.overlaps && !passes ? OVERLAPPED_PREFETCH_KIB : PREFETCH_KIB, &s);
    return s;
}
