/* Loader: whole warps, each thread copying 16 bytes at a time with cp.async. */
#pragma once
#include "cuda/kernels/ring.cuh"

#define LOADER_THREADS (THREADS - CONSUMER_THREADS - FEEDER_THREADS)
#define LOADER_ARRIVALS LOADER_THREADS
#define ROWS_AT_ONCE (LOADER_THREADS / 8)

INLINE bool is_loader(int warp) { return 32 * warp < CONSUMER_THREADS + LOADER_THREADS; }
INLINE void prefetch_operands(const product_arguments &, const tensor_map *) {}

INLINE void release_stage(int stage) { arrive_as_warp(empty_barrier(stage)); }

INLINE void copy_piece(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(from)
                 : "memory");
}

/* Rows past M keep whatever the stage held: their sums are never stored. */
INLINE void load_activations(const product_arguments &p, uint32_t stage, tile t, int block,
                             int thread) {
    int piece = thread % 8, first_row = thread / 8, rows = p.m - t.m;
    int first_byte = block * BLOCK_STEPS / SHEET_STEPS * SHEET_ROW_BYTES + piece * 16;
    const uint8_t *from = p.x.data + (t.m + first_row) * p.x.row_stride;
    uint32_t to = stage + sheet_offset(first_row, piece);
    EACH(pass, (TILE_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
        if (first_row + pass * ROWS_AT_ONCE >= min(rows, TILE_M)) break;
        EACH(sheet, STAGE_SHEETS) {
            uint32_t at = to + sheet * SHEET_BYTES + pass * ROWS_AT_ONCE * SHEET_ROW_BYTES;
            int byte = first_byte + sheet * SHEET_ROW_BYTES;
            int inside = max(0, min(16, (int)p.x.cols - byte)); /* the rest arrives as zeros */
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(at)),
                         "l"(from + (inside ? byte : 0)), "r"(inside)
                         : "memory");
        }
        from += ROWS_AT_ONCE * p.x.row_stride;
    }
}

INLINE void load_stage(const product_arguments &p, const tensor_map *, cursor c, tile t, int block,
                       int blocks) {
    int thread = threadIdx.x - CONSUMER_THREADS;
    uint32_t stage = stage_offset(c);
    EACH(row, TILE_BLOCKS) {
        if (row >= t.blocks) break;
        const uint8_t *from = weight_block(p, t.row_block + row, block) + thread * 16;
        EACH(pass, (STAGE_BLOCKS * BLOCK_BYTES / 16 + LOADER_THREADS - 1) / LOADER_THREADS) {
            int at = pass * LOADER_THREADS * 16;
            if (at + thread * 16 < (STAGE_BLOCKS > 1 ? blocks : 1) * BLOCK_BYTES)
                copy_piece(stage + stage_weights(row) + thread * 16 + at, from + at);
        }
    }
    load_activations(p, stage, t, block, thread);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                     shared_address(full_barrier(c.stage)))
                 : "memory");
}

INLINE void finish_loading() { asm volatile("cp.async.wait_all;" ::: "memory"); }
