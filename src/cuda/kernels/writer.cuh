/* What writers share: stores straight from registers, and totals that pass between threads.
 * A writer defines:
 *
 *   init_writer()                  called by one thread
 *   start_writer(), stop_writer()  by every thread
 *   write_tile()                   by the warps that hold the tile's totals
 *   serve_writer()                 by a warp of its own
 *   OUTPUT_STAGES                  ring stages that it takes after each tile
 *   open_output_stage()            called by the loader, to hand one over
 */
#pragma once
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/ring.cuh"

#define Y_BYTES (Y_DTYPE == DTYPE_F32 ? 4 : 2)

/* Y's map, and then any residual's. */
typedef struct output_maps {
    tensor_map of[1 + HAS_OPERAND(ROLE_RESIDUAL)];
} output_maps;

INLINE uint8_t *y_address(const product_arguments &p, int m, int n) {
    return p.y.data + (m * p.y.row_stride + n) * Y_BYTES;
}

/* Columns n, which is even, and n + 1 of a row of a 16-bit Y, which start at `to`. */
INLINE void store_pair(const product_arguments &p, uint8_t *to, bool has_row, int n,
                       uint32_t pair) {
    bool inside = has_row && n < output_cols(p);
    store_word_if(inside && p.y_takes_pairs, to, pair);
    store_half_if(inside && !p.y_takes_pairs, to, pair);
    store_half_if(has_row && n + 1 < output_cols(p) && !p.y_takes_pairs, to + 2, pair >> 16);
}

INLINE void store_acc_fragment(const product_arguments &p, const epilogue &e, int strip, int j,
                               const total totals[STRIPS][STRIP_SUMS]) {
    if (8 * j >= e.rows) return;
    float values[4];
    output_values(p, e, strip, j, totals, values);
    /* In 16 bits, lanes with adjacent columns trade, so that a store fills whole sectors. */
    bool odd = Y_BYTES == 2 && lane_id() & 4;
    int m = e.t.m + lane_id() % 4 * 2, n = thread_column(p, e.t, e.warp, 0, 0) + (odd ? 7 : 0);
    int64_t pitch = p.y.row_stride * Y_BYTES;
    uint8_t *to = y_address(p, m, n) + 8 * j * pitch + strip * BLOCK_ROWS * Y_BYTES;
    m += 8 * j, n += strip * BLOCK_ROWS;
    if (Y_BYTES == 4) {
        EACH(i, 4) {
            store_word_if(m + i % 2 < e.t.end_m && n + i / 2 * 8 < output_cols(p),
                          to + i % 2 * pitch + i / 2 * 8 * Y_BYTES, float_bits(values[i]));
        }
        return;
    }
    uint32_t near = round_pair(Y_DTYPE, values[0], values[1]);
    uint32_t far = round_pair(Y_DTYPE, values[2], values[3]);
    uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? near : far, 4);
    uint32_t left = odd ? traded : near, right = odd ? far : traded;
    store_pair(p, to, m < e.t.end_m, n, pick_bytes(left, right, 0x5410));
    store_pair(p, to + pitch, m + 1 < e.t.end_m, n, pick_bytes(left, right, 0x7632));
}

/* Adding it changes nothing, not even a zero's sign. */
#define EMPTY_SUM ((total)-0.0F)

/* Number `f` of a thread's ACC_FRAGMENTS: fragment f / STRIPS of strip f % STRIPS. */
INLINE total *acc_fragment(total totals[STRIPS][STRIP_SUMS], int f) {
    return totals[f % STRIPS] + f / STRIPS * 4;
}

/* A fragment travels as 16 bytes. */
INLINE uint4 as_words(const total sums[4]) {
    uint4 words;
    memcpy(&words, sums, sizeof words);
    return words;
}

INLINE void add_words(total sums[4], uint4 words) {
    total other[4];
    memcpy(other, &words, sizeof words);
    EACH(i, 4) sums[i] += other[i];
}

/* Where the thread's fragment stands in slot `slot` of a buffer. */
INLINE uint32_t slot_offset(int slot) {
    return slot * SLOT_BYTES + threadIdx.x % OUTPUT_THREADS * ACC_FRAGMENT_BYTES;
}

INLINE uint4 &shared_words(uint32_t offset) { return *(uint4 *)(shared + offset); }
