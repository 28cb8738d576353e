/* Writer: a 16-bit tile is transposed into sheets, which TMA stores while the next tile is summed.
 *
 * The sheets need no memory of their own. After a tile's last stage the loader hands out
 * OUTPUT_STAGES empty ones. Consumers fill them and arrive on `written`; the writer's warp stores
 * them, and then releases them on the consumers' behalf. */
#pragma once
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/ptx_hopper.cuh"

#define SHEETS_THAT_FIT (STAGE_BYTES / SHEET_BYTES)
#define OUTPUT_STAGES ((TILE_BLOCKS + SHEETS_THAT_FIT - 1) / SHEETS_THAT_FIT)
#define SHEETS_AT_ONCE ((TILE_BLOCKS + OUTPUT_STAGES - 1) / OUTPUT_STAGES)

/* Sheets stand in the order in which they are filled, so that the first stage is soon free again.
 */
INLINE int sheet_number(int group, int strip) { return strip * GROUPS_N + group; }
INLINE int block_of_sheet(int number) { return number % GROUPS_N * STRIPS + number / GROUPS_N; }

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

#define COPIED_AT_ONCE (TILE_M / 16)

/* Where TMA cannot reach Y, the warpgroup stores its sheet: each warp a quarter of the rows. */
INLINE void copy_out(const product_arguments &p, const epilogue &e, int strip, uint32_t sheet) {
    int lane = lane_id(), row = e.s.first_row / 16 * (TILE_M / 4), end = row + TILE_M / 4;
    int n = strip_column(e.t, e.s, strip) - e.s.first_row + 2 * lane;
    uint8_t *to = y_address(p, e.t.m + row, n);
    sync_group(e.s);
    KEEP_ROLLED
    for (; row < end; row += COPIED_AT_ONCE) {
        uint32_t pairs[COPIED_AT_ONCE];
        EACH(i, COPIED_AT_ONCE)
            pairs[i] =
                ((const uint32_t *)(shared + sheet + sheet_offset(row + i, lane / 4)))[lane % 4];
        EACH(i, COPIED_AT_ONCE) {
            store_pair(p, to, e.t.m + row + i < p.m, n, pairs[i]);
            to += p.y.row_stride * Y_BYTES;
        }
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
        int number = sheet_number(e.s.group_n, strip);
        for (; passed < number / SHEETS_AT_ONCE; passed++) pass_on_stage(p, c), await_full(c);
        uint32_t sheet = stage_offset(c) + number % SHEETS_AT_ONCE * SHEET_BYTES;
        fill_sheet(e, strip, totals[strip], sheet);
        if (!p.y_has_map && !sits_out(e.t, e.s)) copy_out(p, e, strip, sheet);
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
                int number = output * SHEETS_AT_ONCE + i, block = block_of_sheet(number);
                if (p.y_has_map && number < TILE_BLOCKS && block < t.blocks)
                    store_sheet(y_map, t.m, (t.row_block + block) * BLOCK_ROWS,
                                stage_offset(c) + i * SHEET_BYTES);
            }
            await_sheets_read();
            barrier_arrive_many(empty_barrier(c.stage), CONSUMER_ARRIVALS);
            advance(c, p);
        }
    }
}
