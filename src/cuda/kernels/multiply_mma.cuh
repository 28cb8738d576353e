/* Multiplier: mma.sync, with each warp loading its own fragments of X. */
#pragma once
#include "cuda/kernels/fragments.cuh"
#include "cuda/kernels/mma_types.cuh"

#if MMA_IS_INTEGER
#define MMA ".sync.aligned.m16n8" MMA_K ".row.col" MMA_TYPES ".s32"
#else
#define MMA ".sync.aligned.m16n8" MMA_K ".row.col" MMA_TYPES ".f32"
#endif

/* Later cards are slow without that promise, which NVRTC knows from 12.5 on. */
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1205
#define SPARSE_MMA "mma.sp::ordered_metadata" MMA
#else
#define SPARSE_MMA "mma.sp" MMA
#endif

#define MMA_SUMS                                                                                   \
    SUM_OPERAND(sums[0]), SUM_OPERAND(sums[1]), SUM_OPERAND(sums[2]), SUM_OPERAND(sums[3])

template <int selector>
INLINE void mma(mma_sum sums[4], const uint32_t a[4], const uint32_t *b, uint32_t places) {
#if IS_SPARSE
    asm volatile(SPARSE_MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11},"
                            " {%0, %1, %2, %3}, %12, %13;"
                 : MMA_SUMS
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]),
                   "r"(b[3]), "r"(places), "n"(selector));
#else
    asm volatile("mma" MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : MMA_SUMS
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

/* For each of `strips` strips, sums (+)= a * X over `steps` steps of a half, from `first` on. */
INLINE void multiply(mma_sum (*sums)[STRIP_SUMS], half_fragments *a, int strips,
                     const block_operands &b, int half, int first, int steps, bool restart) {
    if (restart)
        EACH(strip, strips)
            EACH(i, STRIP_SUMS) sums[strip][i] = 0;
    int at_once = steps > 1 || IS_SPARSE ? 2 : 1, lane = lane_id(); /* steps of X in one load */
    EACH(load, (steps + 1) / 2)
        EACH(j, STRIP_ACC_FRAGMENTS) {
            int in_half = first + 2 * load;
            int step = b.first_step + half * HALF_STEPS + (in_half & ~IS_SPARSE);
            int piece = step % SWIZZLE_STEPS * 2 + lane / 8 % (2 * at_once);
            uint32_t x[4], offset = b.x + swizzled_offset(lane % 8, piece) +
                                    step / SWIZZLE_STEPS * SWIZZLE_TILE_BYTES +
                                    j * 8 * SWIZZLE_BYTES;
            if (at_once == 2) load_4_matrices(x, offset);
            else load_2_matrices(x, offset);
            EACH(i, IS_SPARSE ? 1 : at_once)
                EACH(strip, strips) {
                    int fragment = in_half / MMA_STEPS + i;
                    mma_sum *to = sums[strip] + 4 * j;
                    const uint32_t *w = a[strip][fragment], places = PLACES_IN(a[strip]);
                    if (selector_of(fragment)) mma<SELECTS_PLACES>(to, w, x, places);
                    else mma<0>(to, w, x + 2 * i, places);
                }
        }
}

INLINE void settle_reads() {} /* release_stage does */

/* mma.sync has finished when it returns. */
INLINE void await_all_but_last_multiply() {}
INLINE void await_multiplies(mma_sum (*)[STRIP_SUMS], int, int) {}
