/* Whether one launch needs the activation pass, when it starts, and how far ahead it asks for
 * weights. */
#ifndef NMM_CUDA_SCHEDULE_H
#define NMM_CUDA_SCHEDULE_H

#include "cuda/product.h"
#include "cuda/tiles.h"

typedef struct schedule {
    tile_shares tiles;
    bool passes, feeds_x; /* either aligns X */
    bool overlaps;        /* the product may start while the kernel before it runs */
    int shared_bytes, stages, prefetch_blocks;
    rows_timing pass;
} schedule;

schedule make_schedule(const target *t, const kernel *k, const view *x);

#endif
