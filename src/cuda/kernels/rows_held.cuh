/* The activation pass for rows that fit in a CTA's registers, so that all their loads are under way
 * at once. A few rows keep a few SMs busy, and the product waits for every instruction here.
 * Where the grid has a y, each of those CTAs holds the whole row, and stores one octet a thread. */
#pragma once
#include "cuda/kernels/rows_steps.cuh"

#if !GATHERS && !SCATTERS && !SCALES_LAST && HADAMARD <= WARP_COLS

#define OCTET_BYTES dtype_bits(FROM_DTYPE)
#define ELEMENT_BYTES ((OCTET_BYTES + 7) / 8)
#define WIDEST_PIECE (OCTET_BYTES < 16 ? OCTET_BYTES : 16)

INLINE int held_column(int i) { return 8 * (threadIdx.x + i * blockDim.x); }

INLINE uint4 load_piece(const uint8_t *at, int bytes) {
    if (bytes == 16) return *(const uint4 *)at;
    if (bytes == 8) return {((const uint2 *)at)->x, ((const uint2 *)at)->y};
    return {bytes == 4 ? *(const uint32_t *)at : bytes == 2 ? *(const uint16_t *)at : *at};
}

/* In pieces of that many bytes, a constant. Those past the row's end are zeros. */
INLINE octet_bytes fetch_pieces(const view &from, uint32_t row, uint32_t col, int piece) {
    uint32_t first = col / 8 * OCTET_BYTES;
    int left = (uint32_t)from.cols * OCTET_BYTES / 8 - first;
    const uint8_t *at = view_address(&from, row, 0) + first;
    octet_bytes raw = {};
    EACH(i, OCTET_BYTES / piece) {
        uint4 got = i * piece < left ? load_piece(at + i * piece, piece) : uint4{};
        uint32_t *word = raw.words + i * piece / 4;
        if (piece < 4) *word += got.x * (1U << i * piece % 4 * 8);
        else memcpy(word, &got, piece);
    }
    return raw;
}

INLINE uint32_t extend_nibbles(uint32_t bytes) { return bytes | (bytes & 0x08080808U) * 0x1E; }

INLINE uint2 held_codes(const octet_bytes &raw) {
    if (FROM_DTYPE != DTYPE_I4) return {raw.words[0], raw.words[1]};
    uint32_t even = raw.words[0] & 0x0F0F0F0FU, odd = raw.words[0] >> 4 & 0x0F0F0F0FU;
    return {extend_nibbles(pick_bytes(even, odd, 0x5140)),
            extend_nibbles(pick_bytes(even, odd, 0x7362))};
}

/* `to` takes whole, aligned octets. */
INLINE void store_held(const rows_job &job, uint32_t row, int col, float scale,
                       const octet_bytes &raw, const float values[8]) {
    if (!dtype_is_float(FROM_DTYPE)) store_codes(job.to, row, col, held_codes(raw), true);
    else if (X_CODES)
        store_codes(job.to, row, col, quantize_octet(job, row, col, scale, values), true);
    else if (col < (int)job.to.cols) store_wide_octet(&job.to, row, col, values);
}

INLINE void hold_rows(const rows_arguments &arguments, int piece) {
    rows_job job = specialized(arguments.job);
    job.from.col_stride = 1;
    uint32_t row = own_row(job);
    int warps_end = ((int)job.from.cols + WARP_COLS - 1) & -WARP_COLS;
    octet_bytes held[HELD_OCTETS];
    await_operands(arguments);
    job = for_row(job, row);
    EACH(i, HELD_OCTETS) held[i] = fetch_pieces(job.from, row, held_column(i), piece);

    uint32_t largest = 0;
    float values[HELD_OCTETS][8];
    EACH(i, dtype_is_float(FROM_DTYPE) ? HELD_OCTETS : 0) {
        if (held_column(i) >= warps_end) break;
        widen_octet(FROM_DTYPE, &held[i], values[i]);
        if (SCALES_FIRST) scale_columns(job, job.first_factors, held_column(i), values[i]);
        rotate_in_warp(values[i]);
        normalize(values[i]);
        largest = max(largest, largest_of(values[i]));
    }
    float scale = X_CODES && !BLOCK_SCALES ? row_scale(job, row, largest) : 0;
    start_next_kernel();
    EACH(i, HELD_OCTETS) {
        if (held_column(i) >= warps_end) break;
        if (gridDim.y == 1 || blockIdx.y == i)
            store_held(job, row, held_column(i), scale, held[i], values[i]);
    }
}

/* One for each alignment of both ends of the rows. */
ROWS_KERNEL(held_rows)(rows_arguments arguments) { hold_rows(arguments, WIDEST_PIECE); }
ROWS_KERNEL(held_words)(rows_arguments arguments) { hold_rows(arguments, 4); }
ROWS_KERNEL(held_elements)(rows_arguments arguments) { hold_rows(arguments, ELEMENT_BYTES); }

#endif
