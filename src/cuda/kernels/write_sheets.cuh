/* Writer: a 16-bit tile is transposed into sheets, which TMA stores while the next tile is summed.
 *
 * The sheets need no memory of their own. After a tile's last stage the loader hands out
 * OUTPUT_STAGES empty ones. Consumers fill them and arrive on `written`; the writer's warp stores
 * them, and then releases them on the consumers' behalf. */
#pragma once
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/ptx_hopper.cuh"

#define SHEETS_AT_ONCE (STAGE_BYTES / SHEET_BYTES)
#define OUTPUT_STAGES ((TILE_BLOCKS + SHEETS_AT_ONCE - 1) / SHEETS_AT_ONCE)

INLINE uint32_t written_barrier(int stage) { return WRITER_BARRIERS_AT + 8 * stage; }

INLINE void init_writer(const product_arguments &) {
    init_barriers(WRITER_BARRIERS_AT, CONSUMER_ARRIVALS);
}
INLINE void start_writer() {}
INLINE void stop_writer(bool) {}

INLINE void fill_sheet(const epilogue &e, int strip, const total sums[STRIP_SUMS], uint32_t sheet) {
    int lane = lane_id();
    uint32_t at = sheet + sheet_offset(lane / 16 * 8 + lane % 8, e.s.first_row / 8 + lane / 8 % 2);
    EACH(two, STRIP_QUADS / 2) {
        uint32_t pairs[4];
        EACH(i, 2) {
            float values[4];
            quad_values(e, strip, 2 * two + i, sums + 4 * (2 * two + i), values);
            EACH(row, 2)
                pairs[2 * i + row] = round_pair(Y_DTYPE, values[2 * row], values[2 * row + 1]);
        }
        store_4_matrices_transposed(at + two * 16 * SHEET_ROW_BYTES, pairs);
    }
}

/* Where TMA cannot reach Y, each warp stores the columns that it wrote. */
INLINE void copy_out(const product_arguments &p, const epilogue &e, int strip, uint32_t sheet) {
    int pair = lane_id() % 8, n = strip_column(e.t, e.s, strip) + 2 * pair;
    __syncwarp();
#pragma unroll 4
    for (int row = lane_id() / 8; row < TILE_M; row += 4) {
        uint32_t at = sheet + sheet_offset(row, e.s.first_row / 8 + pair / 4) + pair % 4 * 4;
        int m = e.t.m + row;
        store_pair(p, y_address(p, m, n), m, n, *(const uint32_t *)(shared + at));
    }
}

INLINE void pass_on_stage(const product_arguments &p, cursor &c) {
    fence_for_tma();
    arrive_as_warp(written_barrier(c.stage));
    advance(c, p);
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &c,
                       total totals[STRIPS][STRIP_SUMS]) {
    int passed = 0;
    await_full(c);
    EACH(strip, STRIPS) {
        int block = e.s.group_n * STRIPS + strip;
        for (; passed < block / SHEETS_AT_ONCE; passed++) pass_on_stage(p, c), await_full(c);
        uint32_t sheet = stage_offset(c) + block % SHEETS_AT_ONCE * SHEET_BYTES;
        fill_sheet(e, strip, totals[strip], sheet);
        if (!p.y_has_map) copy_out(p, e, strip, sheet);
    }
    pass_on_stage(p, c);
    for (; passed < OUTPUT_STAGES - 1; passed++) await_full(c), pass_on_stage(p, c);
}

INLINE void serve_writer(const product_arguments &p, const tensor_map *y_map) {
    if (p.y_has_map) prefetch_map(y_map);
    int input_stages = (p.col_blocks + STAGE_BLOCKS - 1) / STAGE_BLOCKS;
    uint32_t laps = 0; /* a bit for each stage's `written` */
    cursor c = {};
    EACH_TILE(index, p) {
        tile t = locate_tile(p, index);
        c.stage = (c.stage + input_stages) % p.stages;
        EACH(output, OUTPUT_STAGES) {
            barrier_wait(written_barrier(c.stage), laps >> c.stage & 1);
            laps ^= 1 << c.stage;
            EACH(i, SHEETS_AT_ONCE) {
                int block = output * SHEETS_AT_ONCE + i, row_block = t.row_block + block;
                if (p.y_has_map && block < blocks_down(p, t))
                    store_sheet(y_map, t.m, row_block * BLOCK_ROWS,
                                stage_offset(c) + i * SHEET_BYTES);
            }
            await_sheets_read();
            barrier_arrive_many(empty_barrier(c.stage), CONSUMER_ARRIVALS);
            advance(c, p);
        }
    }
}
