#include "cuda/schedule.h"

/* Of weights, over all CTAs. A prefetch must end before the loads start, or they queue behind it.
 */
#define PREFETCH_KIB 2048            /* while a kernel sets itself up */
#define OVERLAPPED_PREFETCH_KIB 4096 /* while the product before it ends */
/* Loads beyond what keeps memory busy only let some CTAs starve the others. */
#define IN_FLIGHT_KIB 4096
#define FEWEST_IN_FLIGHT 3 /* stages */

/* The fewest CTAs that finish the tiles in as few rounds as all that fit would. */
static int64_t walkers_for(const target *t, const geometry *g, int64_t tiles) {
    if (g->writer == WRITE_CLUSTER) return tiles;
    int64_t resident = larger(1, (int64_t)t->sms * g->tiling.ctas / g->parts);
    return ceil_div(tiles, ceil_div(tiles, resident));
}

/* CTAs that start early land wherever there is room, away from those that read the same operands.
 * That costs a product that is bound by L2 up to a quarter of its time, and saves it a microsecond.
 */
static bool gains_by_starting_early(const layout *l, const schedule *s, int64_t m) {
    double products = (double)m * (double)l->n * (double)l->k;
    return s->m_tiles == 1 || products < (l->bits == 8 ? 4e9 : 3e10);
}

static void pace_weights(const kernel *k, int64_t prefetch_kib, schedule *s) {
    const geometry *g = &k->geometry;
    int64_t across = smaller(s->walkers, s->n_tiles) * g->parts;
    int64_t step_bytes = across * g->tile_blocks * k->problem.layout.block_bytes;
    s->prefetch_blocks = (int)(prefetch_kib * 1024 / step_bytes);
    int64_t enough = ceil_div(IN_FLIGHT_KIB * 1024L, step_bytes * g->stage_blocks);
    if (s->m_tiles > 1) s->prefetch_blocks = (int)smaller(s->prefetch_blocks, g->stage_blocks * 2L);
    else s->stages = (int)smaller(g->stages, larger(enough, FEWEST_IN_FLIGHT + g->lags));
}

schedule make_schedule(const target *t, const kernel *k, int64_t m, bool passes) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    schedule s = {.m_tiles = (int)ceil_div(m, g->tiling.m),
                  .n_tiles = (int)ceil_div(l->row_blocks, g->tile_blocks),
                  .band_tiles = g->tiling.m < 256 ? 8 : 4, /* about as tall as a wave is wide */
                  .stages = g->stages};
    s.walkers = walkers_for(t, g, (int64_t)s.m_tiles * s.n_tiles);
    bool asked = k->problem.flags & NMM_OVERLAP, early = gains_by_starting_early(l, &s, m);
    s.overlaps = passes || (asked && early);
    s.pass = (rows_timing){.overlaps = asked, .starts_product = early};
    pace_weights(k, s.overlaps && !passes ? OVERLAPPED_PREFETCH_KIB : PREFETCH_KIB, &s);
    return s;
}
