#include "cuda/schedule.h"

/* Of weights, over all CTAs. A prefetch must end before the loads start, or they queue behind it.
 */
#define PREFETCH_KIB 2048            /* while a kernel sets itself up */
#define OVERLAPPED_PREFETCH_KIB 4096 /* while the product before it ends */
#define PASS_PREFETCH_KIB 4096       /* while the activation pass runs */
#define LARGEST_IDLE_PASS (4 << 20)  /* elements; a larger one keeps memory busy by itself */
/* Loads beyond what keeps memory busy only let some CTAs starve the others. */
#define IN_FLIGHT_KIB 4096
#define FEWEST_IN_FLIGHT 3 /* stages */

/* The fewest CTAs that finish the tiles in as few rounds as all that fit would. */
static int64_t walkers_for(const target *t, const geometry *g, int64_t tiles) {
    if (g->writer == WRITE_CLUSTER) return tiles;
    int64_t resident = larger(1, (int64_t)t->sms * g->tiling.ctas / g->parts);
    return ceil_div(tiles, ceil_div(tiles, resident));
}

static weight_heads heads_of(const kernel *k, const operands *o, const schedule *s) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    int64_t across = ceil_div(s->walkers, smaller(s->m_tiles, BAND_TILES));
    int64_t rows = smaller(across * g->tile_blocks, l->row_blocks);
    int64_t blocks = PASS_PREFETCH_KIB * 1024L / (rows * g->parts * l->block_bytes);
    return (weight_heads){.data = o->weight,
                          .row_pitch = l->col_blocks * l->block_bytes,
                          .part_pitch = (int64_t)s->part_blocks * l->block_bytes,
                          .rows = (int)rows,
                          .parts = g->parts,
                          .bytes = (int)smaller(blocks, s->part_blocks) * l->block_bytes};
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

schedule make_schedule(const target *t, const kernel *k, const operands *o, bool passes) {
    const layout *l = &k->problem.layout;
    const geometry *g = &k->geometry;
    schedule s = {.m_tiles = (int)ceil_div(o->x.rows, g->tiling.m),
                  .n_tiles = (int)ceil_div(l->row_blocks, g->tile_blocks),
                  .part_blocks = (int)round_up(ceil_div(l->col_blocks, g->parts), g->run),
                  .overlaps = overlaps_launches(t) && (passes || k->problem.flags & NMM_OVERLAP),
                  .stages = g->stages};
    s.walkers = walkers_for(t, g, (int64_t)s.m_tiles * s.n_tiles);
    /* CTAs that start early land wherever there is room, which can cost a quarter of the time. */
    s.in_pairs = s.overlaps && is_hopper(t) && s.m_tiles > 1 && g->parts == 1 && s.walkers % 2 == 0;
    if (s.overlaps && passes && o->x.rows * l->k <= LARGEST_IDLE_PASS) s.heads = heads_of(k, o, &s);
    pace_weights(k, s.heads.bytes ? 0 : s.overlaps ? OVERLAPPED_PREFETCH_KIB : PREFETCH_KIB, &s);
    return s;
}
