/* X into a stage with cp.async: COPY_THREADS threads, each COPY_BYTES at a time. */
#pragma once
#include "cuda/kernels/ring.cuh"

#define ROW_THREADS (SWIZZLE_BYTES / COPY_BYTES)
#define ROWS_AT_ONCE (COPY_THREADS / ROW_THREADS)

/* What lies past the row's end arrives as zeros. Only 16 bytes can straddle it. */
INLINE void copy_in_row(uint32_t to, const uint8_t *row, int byte, int row_bytes) {
#if COPY_BYTES == 16
    int inside = max(0, min(16, row_bytes - byte));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(row + (inside ? byte : 0)), "r"(inside)
                 : "memory");
#else
    asm volatile("{.reg .pred past; setp.ge.s32 past, %2, %3;"
                 "cp.async.ca.shared.global [%0], [%1], %4, past;}" ::"r"(shared_address(to)),
                 "l"(row + byte), "r"(byte), "r"(row_bytes), "n"(COPY_BYTES)
                 : "memory");
#endif
}

/* Rows past the tile's end may keep whatever the stage held: their sums are never stored. */
INLINE void copy_rows(const product_arguments &p, cursor c, tile t, int block, int thread) {
    int in_row = thread % ROW_THREADS * COPY_BYTES, first_row = thread / ROW_THREADS;
    int first_byte = block * BLOCK_STEPS / SWIZZLE_STEPS * SWIZZLE_BYTES + in_row;
    const uint8_t *from = p.x.data + (t.m + first_row) * p.x.row_stride;
    uint32_t to = stage_offset(c) + swizzled_offset(first_row, in_row / 16) + in_row % 16;
    EACH(pass, (TILE_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
        int down = pass * ROWS_AT_ONCE;
        bool has_row = first_row + down < min(t.end_m - t.m, TILE_M);
        /* Narrow copies are many, and a branch would cost more than each. */
        if (COPY_BYTES == 16 && !has_row) break;
        uint32_t at = (to ^ down % 8 * 16) + down * SWIZZLE_BYTES;
        EACH(i, STAGE_SWIZZLE_TILES)
            copy_in_row(at + i * SWIZZLE_TILE_BYTES, from, first_byte + i * SWIZZLE_BYTES,
                        has_row ? p.x.cols : 0);
        from += ROWS_AT_ONCE * p.x.row_stride;
    }
}
