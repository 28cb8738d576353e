/* How one launch spreads over the SMs, and how far ahead it asks for weights. */
#ifndef NMM_CUDA_SCHEDULE_H
#define NMM_CUDA_SCHEDULE_H

#include "cuda/product.h"

typedef struct schedule {
    int m_tiles, n_tiles, band_tiles;
    int64_t walkers; /* CTAs along the grid's x */
    bool overlaps;   /* the product may start while the kernel before it runs */
    int stages, prefetch_blocks;
    rows_timing pass;
} schedule;

schedule make_schedule(const target *t, const kernel *k, int64_t m, bool passes);

#endif
