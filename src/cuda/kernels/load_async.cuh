/* Loader: whole warps, each thread copying 16 bytes at a time with cp.async. */
#pragma once
#define LOADER_THREADS (THREADS - CONSUMER_THREADS - FEEDER_THREADS)
#define LOADER_ARRIVALS LOADER_THREADS
#define LOADER_COPIES 1
#define COPY_THREADS LOADER_THREADS
#define COPY_BYTES 16
#include "cuda/kernels/copy_rows.cuh"

INLINE bool is_loader(int warp) { return 32 * warp < CONSUMER_THREADS + LOADER_THREADS; }
INLINE void prefetch_operands(const product_arguments &, const input_maps &, tile) {}

INLINE void acquire_stage(cursor c) { await_full(c); }
INLINE void release_stage(int stage) { arrive_as_warp(empty_barrier(stage)); }

INLINE void copy_piece(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(from)
                 : "memory");
}

INLINE void load_stage(const product_arguments &p, const input_maps &, cursor c, tile t, int block,
                       int blocks) {
    int thread = threadIdx.x - CONSUMER_THREADS;
    uint32_t stage = stage_offset(c);
    EACH(row, TILE_BLOCKS) {
        if (row >= t.blocks) break;
        const uint8_t *from = weight_block(p, t, row, block) + thread * 16;
        EACH(pass, (STAGE_BLOCKS * BLOCK_BYTES / 16 + LOADER_THREADS - 1) / LOADER_THREADS) {
            int at = pass * LOADER_THREADS * 16;
            if (at + thread * 16 < (STAGE_BLOCKS > 1 ? blocks : 1) * BLOCK_BYTES)
                copy_piece(stage + stage_weights(row) + thread * 16 + at, from + at);
        }
    }
    copy_rows(p, c, t, block, thread);
    arrive_after_copies(c);
}
