/* The ring of stages in shared memory. The loader fills a stage once its `empty` barrier has
 * flipped, and consumers read it once its `full` barrier has. */
#pragma once
#include "cuda/kernels/tile.cuh"

typedef struct cursor {
    int stage;
    uint32_t phase; /* of its barriers; it flips each time round the ring */
} cursor;

INLINE uint32_t stage_offset(cursor c) { return RING_AT + c.stage * STAGE_BYTES; }
INLINE uint32_t full_barrier(int stage) { return FULL_AT + 8 * stage; }
INLINE uint32_t empty_barrier(int stage) { return EMPTY_AT + 8 * stage; }

INLINE void advance(cursor &c, const product_arguments &p) {
    if (++c.stage == p.stages) c.stage = 0, c.phase ^= 1;
}

/* For one thread. Barriers are set up one at a time even where a warp's lanes each name one. */
INLINE void init_barriers(uint32_t first, int arrivals) {
    EACH(stage, MAX_STAGES) barrier_init(first + 8 * stage, arrivals);
}

INLINE void await_empty(cursor c) { barrier_wait(empty_barrier(c.stage), c.phase ^ 1); }
INLINE void await_full(cursor c) { barrier_wait(full_barrier(c.stage), c.phase); }

/* racecheck does not see that one lane's arrival, after __syncwarp, stands for the whole warp. */
#ifdef FOR_RACECHECK
#define ARRIVING_LANES 32
#else
#define ARRIVING_LANES 1
#endif
#define CONSUMER_ARRIVALS (CONSUMER_WARPS * ARRIVING_LANES)

INLINE void arrive_as_warp(uint32_t barrier) {
    __syncwarp();
    if (ARRIVING_LANES > 1 || lane_id() == 0) barrier_arrive(barrier);
}

/* The thread's arrival comes when its cp.async copies have landed. */
INLINE void arrive_after_copies(cursor c) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                     shared_address(full_barrier(c.stage)))
                 : "memory");
}
