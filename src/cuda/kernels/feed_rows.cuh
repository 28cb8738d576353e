/* Feeder: a warpgroup copies rows of X that TMA cannot reach. Both their ends lie on multiples of
 * FED_COLS elements. */
#pragma once
#define COPY_THREADS FEEDER_THREADS
#define COPY_BYTES (MMA_IS_16_BIT ? 2 * FED_COLS : FED_COLS)
#include "cuda/kernels/copy_rows.cuh"

INLINE void feed_stage(const product_arguments &p, cursor c, tile t, int block) {
    await_empty(c);
    copy_rows(p, c, t, block, threadIdx.x - (THREADS - FEEDER_THREADS));
    arrive_after_copies(c);
}
