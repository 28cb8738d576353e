/* What the writers by TMA share. A 16-bit tile goes into swizzle tiles, one for each block of
 * columns, which TMA stores while the next tile is summed.
 *
 * They need no memory of their own. After a tile's last stage the loader hands out OUTPUT_STAGES
 * more, which are empty or hold the tile's residual. Consumers fill them and arrive on `written`;
 * the writer's warp stores them, and then releases them on the consumers' behalf. */
#pragma once
#include "cuda/kernels/ptx_hopper.cuh"
#include "cuda/kernels/writer.cuh"

#define OUTPUT_BLOCKS (TILE_BLOCKS / (1 + IS_GATED))
#define BLOCKS_THAT_FIT (STAGE_BYTES / SWIZZLE_TILE_BYTES)
#define OUTPUT_STAGES ((OUTPUT_BLOCKS + BLOCKS_THAT_FIT - 1) / BLOCKS_THAT_FIT)
#define BLOCKS_AT_ONCE ((OUTPUT_BLOCKS + OUTPUT_STAGES - 1) / OUTPUT_STAGES)
REQUIRE(Y_BYTES == 2 && TILE_M % 16 == 0 && WARPGROUPS_K == 1 && BLOCKS_THAT_FIT >= 1);

/* Blocks stand in the order in which they are filled, so that the first stage is soon free again.
 */
INLINE int turn_of(int warpgroup, int strip) { return strip * WARPGROUPS_N + warpgroup; }
INLINE int block_of_turn(int turn) { return turn % WARPGROUPS_N * STRIPS + turn / WARPGROUPS_N; }

INLINE uint32_t written_barrier(int stage) { return WRITER_BARRIERS_AT + 8 * stage; }

/* TMA stops at the end of Y, but at no row before it. */
INLINE bool tma_stores(const product_arguments &p, tile t) {
    return p.y_has_map && (t.end_m == p.m || t.m + TILE_M <= t.end_m);
}

INLINE void init_writer(const product_arguments &) {
    init_barriers(WRITER_BARRIERS_AT, CONSUMER_ARRIVALS);
}
INLINE void start_writer() {}
INLINE void stop_writer(bool) {}

#define COPIED_AT_ONCE (TILE_M / 16)

/* For an expert's last tile, where Y is aligned: a warp takes four rows at a time. */
INLINE void copy_aligned_rows_out(const product_arguments &p, tile t, int row, int rows, int n,
                                  uint32_t start) {
    int piece = lane_id() % 8, end = min(row + rows, t.end_m - t.m);
    row += lane_id() / 8, n += 8 * piece;
    if (n >= output_cols(p)) end = 0;
    uint8_t *to = y_address(p, t.m + row, n);
#pragma unroll 4
    for (; row < end; row += 4, to += 4 * p.y.row_stride * Y_BYTES)
        *(uint4 *)to = shared_words(start + swizzled_offset(row, piece));
    __syncwarp();
}

/* Where TMA cannot, a warp stores some rows of a swizzle tile, whose first column is `n`. */
INLINE void copy_rows_out(const product_arguments &p, tile t, int row, int rows, int n,
                          uint32_t start) {
    if (!SCHEDULE_IS_STATIC && p.y_has_map) return copy_aligned_rows_out(p, t, row, rows, n, start);
    int lane = lane_id(), end = row + rows;
    n += 2 * lane;
    uint8_t *to = y_address(p, t.m + row, n);
    if (ROW_STEP < TILE_M) end = min(end, t.end_m - t.m);
    KEEP_ROLLED
    for (; row < end; row += COPIED_AT_ONCE) {
        uint32_t pairs[COPIED_AT_ONCE];
        EACH(i, COPIED_AT_ONCE)
            pairs[i] =
                ((const uint32_t *)(shared + start + swizzled_offset(row + i, lane / 4)))[lane % 4];
        EACH(i, COPIED_AT_ONCE) {
            store_pair(p, to, t.m + row + i < t.end_m, n, pairs[i]);
            to += p.y.row_stride * Y_BYTES;
        }
    }
}

/* Calls `work` with the place in the stage and the column of each of the tile's blocks in it. */
template <typename function>
INLINE void each_block_of_stage(const product_arguments &p, cursor c, tile t, int output,
                                function work) {
    EACH(i, BLOCKS_AT_ONCE) {
        int turn = output * BLOCKS_AT_ONCE + i, block = block_of_turn(turn);
        if (turn < OUTPUT_BLOCKS && block < t.blocks)
            work(stage_offset(c) + i * SWIZZLE_TILE_BYTES, row_of_blocks(p, t, block) * BLOCK_ROWS);
    }
}

INLINE bool stages_residual(const product_arguments &p) {
    return HAS_OPERAND(ROLE_RESIDUAL) && p.residual_has_map;
}

INLINE void open_output_stage(const product_arguments &p, const output_maps &maps, cursor c, tile t,
                              int output) {
    uint32_t barrier = full_barrier(c.stage), bytes = 0;
    if (!stages_residual(p)) return barrier_arrive(barrier);
    each_block_of_stage(p, c, t, output, [&](uint32_t, int) { bytes += SWIZZLE_TILE_BYTES; });
    barrier_expect(barrier, bytes);
    each_block_of_stage(p, c, t, output, [&](uint32_t to, int n) {
        fetch_box(to, &maps.of[HAS_OPERAND(ROLE_RESIDUAL)], t.m, n, barrier);
    });
}

INLINE void pass_on_stage(const product_arguments &p, cursor &c) {
    fence_for_tma();
    arrive_as_warp(written_barrier(c.stage));
    advance(c, p);
}

INLINE void serve_writer(const product_arguments &p, const output_maps &maps) {
    if (p.y_has_map) prefetch_map(maps.of);
    if (stages_residual(p)) prefetch_map(maps.of + 1);
    uint32_t phases = 0; /* a bit for each stage's `written` */
    cursor c = {};
    EACH_TILE(w, p) {
        tile t = tile_at(p, w);
        int input_stages = (t.end_block - t.first_block + STAGE_BLOCKS - 1) / STAGE_BLOCKS;
        c.stage = (c.stage + input_stages) % p.stages;
        if (t.pauses) continue;
        EACH(output, OUTPUT_STAGES) {
            barrier_wait(written_barrier(c.stage), phases >> c.stage & 1);
            phases ^= 1 << c.stage;
            if (tma_stores(p, t)) {
                each_block_of_stage(p, c, t, output, [&](uint32_t from, int n) {
                    store_box(maps.of, t.m, n, from);
                });
            }
            await_boxes_read();
            barrier_arrive_many(empty_barrier(c.stage), CONSUMER_ARRIVALS);
            advance(c, p);
        }
    }
}
