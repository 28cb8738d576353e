/* How one launch spreads over the SMs, and how far ahead it asks for weights. */
#ifndef NMM_CUDA_SCHEDULE_H
#define NMM_CUDA_SCHEDULE_H

#include "cuda/product.h"

typedef struct schedule {
    int m_tiles, n_tiles, part_blocks;
    int64_t walkers; /* CTAs along the grid's x */
    bool overlaps;   /* the product may start while the kernel before it runs */
    bool in_pairs;   /* two CTAs that read the same weights stay on adjacent SMs */
    int stages, prefetch_blocks;
    weight_heads heads; /* for the activation pass to prefetch */
} schedule;

schedule make_schedule(const target *t, const kernel *k, const operands *o, bool passes);

#endif
