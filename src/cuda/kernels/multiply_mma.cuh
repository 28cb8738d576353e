/* Multiplier: mma.sync, with each warp loading its own fragments of X. */
#pragma once
#include "cuda/kernels/fragments.cuh"

#if MMA_DTYPE == DTYPE_F16
#define MMA "m16n8k16.row.col.f32.f16.f16.f32"
#elif MMA_DTYPE == DTYPE_BF16
#define MMA "m16n8k16.row.col.f32.bf16.bf16.f32"
#elif MMA_DTYPE == DTYPE_E4M3
#define MMA "m16n8k32.row.col.f32.e4m3.e4m3.f32"
#elif MMA_DTYPE == DTYPE_I8
#define MMA "m16n8k32.row.col.s32.s8.s8.s32"
#else
#define MMA "m16n8k64.row.col.s32.s4.s4.s32"
#endif

INLINE void mma(mma_sum sums[4], const uint32_t a[4], const uint32_t b[2]) {
    asm volatile(
        "mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : SUM_OPERAND(sums[0]), SUM_OPERAND(sums[1]), SUM_OPERAND(sums[2]), SUM_OPERAND(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* For each of `strips` strips, sums (+)= a * X over `steps` steps of a half, from `first` on. */
INLINE void multiply(mma_sum (*sums)[STRIP_SUMS], half_fragments *a, int strips,
                     const block_operands &b, int half, int first, int steps, bool restart) {
    if (restart)
        EACH(strip, strips)
            EACH(i, STRIP_SUMS) sums[strip][i] = 0;
    int at_once = steps > 1 ? 2 : 1, lane = lane_id();
    EACH(load, steps / at_once)
        EACH(j, STRIP_ACC_FRAGMENTS) {
            int in_half = first + load * at_once, step = b.first_step + half * HALF_STEPS + in_half;
            int piece = step % SWIZZLE_STEPS * 2 + lane / 8 % (2 * at_once);
            uint32_t x[2][2], offset = b.x + swizzled_offset(lane % 8, piece) +
                                       step / SWIZZLE_STEPS * SWIZZLE_TILE_BYTES +
                                       j * 8 * SWIZZLE_BYTES;
            if (at_once == 2) load_4_matrices(x[0], offset);
            else load_2_matrices(x[0], offset);
            EACH(i, at_once)
                EACH(strip, strips) mma(sums[strip] + 4 * j, a[strip][in_half + i], x[i]);
        }
}

INLINE void settle_reads() {} /* release_stage does */

/* mma.sync has finished when it returns. */
INLINE void await_all_but_last_multiply() {}
INLINE void await_multiplies(mma_sum (*)[STRIP_SUMS], int, int) {}
