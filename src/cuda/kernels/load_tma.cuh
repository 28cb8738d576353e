/* Loader: one thread, which drives TMA. */
#pragma once
#include "cuda/kernels/ptx_hopper.cuh"
#include "cuda/kernels/ring.cuh"

#define LOADER_ARRIVALS 1
#define LOADER_COPIES 0

INLINE bool is_loader(int warp) { return warp == CONSUMER_WARPS && elected(); }

/* wgmma reads shared memory as TMA does, so it needs a fence to see what threads wrote. */
INLINE void acquire_stage(cursor c) {
    await_full(c);
    if (USES_WGMMA && FEEDS_X) fence_for_tma();
}

/* An arrival can overtake the warp's own reads of the stage, and TMA would then overwrite it under
 * them. Awaiting a wgmma proves that its operands were read; nothing does so for mma.sync. */
INLINE void release_stage(int stage) {
    if (!USES_WGMMA) fence_for_tma();
    arrive_as_warp(empty_barrier(stage));
}

INLINE bool is_short(const product_arguments &p, tile t) {
    return SCHEDULE_IS_STATIC && t.m >= p.short_m;
}

INLINE const tensor_map *map_of(const product_arguments &p, const input_maps &maps, tile t) {
    return is_short(p, t) ? &maps.of_short_tile : &maps.of_tiles;
}

/* L2 is coherent, so this is right even if the previous kernel is still writing the weights. */
INLINE void prefetch_operands(const product_arguments &p, const input_maps &x_maps, tile t) {
    if (!FEEDS_X) prefetch_map(map_of(p, x_maps, t));
    int blocks = min(p.prefetch_blocks, t.end_block - t.first_block);
    if (blocks <= 0) return;
    KEEP_ROLLED
    for (int row = 0; row < t.blocks; row++)
        prefetch_bytes(weight_block(p, t, row, t.first_block), blocks * BLOCK_BYTES);
}

INLINE void load_stage(const product_arguments &p, const input_maps &x_maps, cursor c, tile t,
                       int block, int blocks) {
    uint32_t stage = stage_offset(c), barrier = full_barrier(c.stage);
    int rows = t.blocks, bytes = blocks * BLOCK_BYTES;
    int x_rows = FEEDS_X ? 0 : is_short(p, t) ? p.m - t.m : TILE_M;
    barrier_expect(barrier, x_rows * (X_BYTES / TILE_M) + rows * bytes);
    const uint8_t *from = weight_block(p, t, 0, block);
    int64_t pitch = (int64_t)p.col_blocks * BLOCK_BYTES;
    KEEP_ROLLED
    for (int row = 0; row < rows; row += 1 + IS_GATED) {
        load_bytes(stage + stage_weights(row), from, bytes, barrier);
        if (IS_GATED)
            load_bytes(stage + stage_weights(row + 1), from + p.row_blocks / 2 * pitch, bytes,
                       barrier);
        from += pitch;
    }
    if (FEEDS_X) return;
    int first = block * BLOCK_STEPS / SWIZZLE_STEPS;
    const tensor_map *x_map = map_of(p, x_maps, t);
    if (in_whole_swizzle_tiles(&p.x) && !is_short(p, t)) {
        load_box(stage, x_map, 0, t.m, first, barrier);
        return;
    }
    KEEP_ROLLED
    for (int i = 0; i < STAGE_SWIZZLE_TILES; i++)
        load_box(stage + i * SWIZZLE_TILE_BYTES, x_map, (first + i) * SWIZZLE_BYTES, t.m, 0,
                 barrier);
}
