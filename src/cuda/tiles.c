#include "cuda/tiles.h"

#define DRIFTING_ROUNDS 16

/* How N is cut. Widths count warpgroups. */
typedef struct columns {
    int64_t wide, width, narrow;
} columns;

/* Gives each of `lanes` CTAs at most `each` of the warpgroups, in tiles of two widths: 3 + 2 + 2
 * where whole tiles would give some 3 + 3 + 3, and others 3 + 3. */
static columns even_columns(int64_t warpgroups, int64_t lanes, int64_t each, int64_t widest) {
    int64_t rounds = ceil_div(each, widest), width = ceil_div(each, rounds);
    int64_t wide = smaller((each - rounds * (width - 1)) * lanes, ceil_div(warpgroups, width));
    int64_t rest = warpgroups - wide * width;
    return (columns){wide, width, rest > 0 ? ceil_div(rest, width - 1) : 0};
}

static tile_order order_of(int64_t m_tiles, int64_t height, columns c, int strips) {
    return (tile_order){.tiles = (uint32_t)(m_tiles * (c.wide + c.narrow)),
                        .m_tiles = (uint32_t)m_tiles,
                        .wide_columns = (uint32_t)c.wide,
                        .wide_blocks = (uint32_t)(c.width * strips),
                        .wide_band = divisor_of(height * c.wide),
                        .narrow_band = divisor_of(larger(1, height * c.narrow)),
                        .height = divisor_of(height),
                        .last_height = divisor_of(larger(1, m_tiles % height))};
}

/* A GPC gets consecutive CTAs, and fetches once what they read together. In whole columns of a
 * band, the same ones share weights in every round, and so stay in step. If they drift apart, L2
 * cannot deliver 8-bit weights fast enough. */
static int64_t most_walkers(const target *t, const layout *l, const geometry *g, int64_t tiles,
                            int64_t height) {
    if (g->writer == WRITE_CLUSTER) return tiles;
    int64_t resident = larger(1, (int64_t)t->sms * g->tiling.ctas / g->split_k);
    bool drifts = l->bits == 8 && tiles > DRIFTING_ROUNDS * resident && resident > height;
    return smaller(tiles, drifts ? resident - resident % height : resident);
}

tile_shares share_tiles(const target *t, const layout *l, const geometry *g, int64_t m) {
    const tiling *s = &g->tiling;
    int64_t m_tiles = ceil_div(m, s->m), warpgroups = ceil_div(l->row_blocks, s->strips);
    int64_t height = smaller(m_tiles, s->m < 256 ? 8 : 4); /* about as tall as a wave is wide */
    columns c = {ceil_div(warpgroups, s->warpgroups_n), s->warpgroups_n, 0};
    int64_t tiles = m_tiles * c.wide, most = most_walkers(t, l, g, tiles, height);
    /* The fewest that finish in as few rounds. */
    int64_t rounds = ceil_div(tiles, most);
    int64_t walkers = smaller(round_up(ceil_div(tiles, rounds), height), most);
    if (g->variable_tile_n && rounds > 1 && m_tiles <= most) {
        int64_t each = ceil_div(warpgroups, most / m_tiles), lanes = ceil_div(warpgroups, each);
        if (each < rounds * s->warpgroups_n) {
            c = even_columns(warpgroups, lanes, each, s->warpgroups_n);
            walkers = lanes * m_tiles;
        }
    }
    return (tile_shares){order_of(m_tiles, height, c, s->strips), walkers};
}

tile_shares share_stack_tiles(const target *t, problem p, const geometry *g, int64_t m) {
    const tiling *s = &g->tiling;
    p.m = m;
    workload w = workload_of(&p);
    int64_t across = ceil_div(p.layout.row_blocks, g->tile_blocks);
    int64_t most_m_tiles = (m + smaller(p.layout.experts, m) * (s->m - 1)) / s->m;
    columns typical = {w.weights * across, s->warpgroups_n, 0};
    return (tile_shares){order_of(ceil_div(w.m, s->m), 1, typical, s->strips),
                         most_walkers(t, &p.layout, g, most_m_tiles * across, 1)};
}
