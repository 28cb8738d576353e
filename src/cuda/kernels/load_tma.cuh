/* Loader: one thread, which drives TMA. CTAs that share X each load a share of its rows into all of
 * them, so a stage is empty only when the consumers of all have released it. */
#pragma once
#include "cuda/kernels/ptx_hopper.cuh"
#include "cuda/kernels/ring.cuh"

#define LOADER_ARRIVALS 1

INLINE bool is_loader(int warp) { return warp == CONSUMER_WARPS && elected(); }

/* L2 is coherent, so this is right even if the previous kernel is still writing the weights. */
INLINE void prefetch_operands(const product_arguments &p, const tensor_map *x_map) {
    prefetch_map(x_map);
    int blocks = min(p.prefetch_blocks, end_block(p) - first_block(p));
    if (blocks <= 0) return;
    tile t = locate_tile(p, blockIdx.x);
    KEEP_ROLLED
    for (int row = 0; row < blocks_down(p, t); row++)
        prefetch_bytes(weight_block(p, t.row_block + row, first_block(p)), blocks * BLOCK_BYTES);
}

/* Every thread waits until the other sharers' barriers exist. */
INLINE void start_loading() {
    if (SHARERS > 1) cluster_arrive(), cluster_wait();
}

INLINE void release_stage_for(int warps, int stage, int sharer) {
    if (SHARERS > 1) barrier_arrive_in(sharer, empty_barrier(stage), warps);
    else barrier_arrive_many(empty_barrier(stage), warps);
}

INLINE void release_stage(int stage) {
    __syncwarp();
    if (lane_id() < SHARERS) release_stage_for(1, stage, lane_id());
}

INLINE void load_activations(const product_arguments &p, const tensor_map *x_map, cursor c, tile t,
                             int first_sheet) {
    int row = blockIdx.x % SHARERS * (TILE_M / SHARERS);
    uint32_t to = stage_offset(c) + row * SHEET_ROW_BYTES, barrier = full_barrier(c.stage);
    if (in_one_box(&p.x, SHARERS)) {
        load_box(to, x_map, 0, t.m, first_sheet, barrier);
        return;
    }
    KEEP_ROLLED
    for (int sheet = 0; sheet < STAGE_SHEETS; sheet++, to += SHEET_BYTES) {
        int byte = (first_sheet + sheet) * SHEET_ROW_BYTES;
        if (SHARERS > 1) spread_box(SHARERS, to, x_map, byte, t.m + row, barrier);
        else load_box(to, x_map, byte, t.m, 0, barrier);
    }
}

INLINE void load_stage(const product_arguments &p, const tensor_map *x_map, cursor c, tile t,
                       int block, int blocks) {
    uint32_t stage = stage_offset(c), barrier = full_barrier(c.stage);
    int rows = blocks_down(p, t), bytes = blocks * BLOCK_BYTES;
    barrier_expect(barrier, X_BYTES + rows * bytes);
    const uint8_t *from = weight_block(p, t.row_block, block);
    KEEP_ROLLED
    for (int row = 0; row < rows; row++, from += (int64_t)p.col_blocks * BLOCK_BYTES)
        load_bytes(stage + stage_weights(row), from, bytes, barrier);
    load_activations(p, x_map, c, t, block * BLOCK_STEPS / SHEET_STEPS);
}

/* A CTA must outlive the other sharers' last arrivals on its barriers. */
INLINE void finish_loading(const product_arguments &p, cursor c) {
    KEEP_ROLLED
    for (int i = 0; SHARERS > 1 && i < p.stages; i++, advance(c, p)) await_empty(c);
}
