/* How the tiles of a product are shared among its CTAs. */
#ifndef NMM_CUDA_TILES_H
#define NMM_CUDA_TILES_H

#include "cuda/geometry.h"

typedef struct tile_shares {
    tile_order order;
    int64_t walkers; /* CTAs along the grid's x; each takes every walkers-th tile */
} tile_shares;

tile_shares share_tiles(const target *t, const layout *l, const geometry *g, int64_t m);
/* The kernel makes its own order from the routing. This one is typical, to pace the loads by. */
tile_shares share_stack_tiles(const target *t, problem p, const geometry *g, int64_t m);

#endif
