/* Multiplier: Hopper's wgmma, which reads X from shared memory and runs while the warps go on.
 * A fragment must not be decoded anew until the multiply that reads it has been awaited. */
#pragma once
#include "cuda/kernels/fragments.cuh"

/* WGMMA_SHAPE, WGMMA_PLACES and WGMMA_SUMS depend on TILE_M, so the host writes them. */
#if MMA_DTYPE == DTYPE_F16
#define WGMMA "k16.f32.f16.f16 " WGMMA_PLACES ", add, 1, 1, 0"
#elif MMA_DTYPE == DTYPE_BF16
#define WGMMA "k16.f32.bf16.bf16 " WGMMA_PLACES ", add, 1, 1, 0"
#elif MMA_DTYPE == DTYPE_E4M3
#define WGMMA "k32.f32.e4m3.e4m3 " WGMMA_PLACES ", add, 1, 1"
#else
#define WGMMA "k32.s32.s8.s8 " WGMMA_PLACES ", add"
#endif

INLINE void wgmma(mma_sum sums[STRIP_SUMS], const uint32_t a[4], uint64_t x, int add) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, " WGMMA_ADD_PLACE ", 0;"
                 "wgmma.mma_async.sync.aligned." WGMMA_SHAPE WGMMA ";}"
                 : WGMMA_SUMS(sums)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x), "r"(add));
}

/* Units are 16 bytes: groups of 8 rows lie 64 apart, and mode 1 is the 128-byte swizzle. */
INLINE uint64_t sheet_descriptor(uint32_t sheet, int offset) {
    uint32_t start = ((shared_address(sheet) >> 4 & 0x3FFF) | 1 << 16) + (offset >> 4);
    return start | 64ULL << 32 | 1ULL << 62;
}

/* For each of `strips` strips, sums (+)= a * X over `steps` steps of a half, from `first` on. */
INLINE void multiply(mma_sum (*sums)[STRIP_SUMS], half_fragments *a, int strips,
                     const block_operands &b, int half, int first, int steps, bool restart) {
    /* Keeps the decoding ahead of the fence. */
    EACH(strip, strips)
        EACH(i, steps)
            EACH(r, 4) {
                asm volatile("" : "+r"(a[strip][first + i][r])::"memory");
            }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(i, steps)
        EACH(strip, strips) {
            int step = b.first_step + half * HALF_STEPS + first + i;
            int offset = step / SHEET_STEPS * SHEET_BYTES + step % SHEET_STEPS * 32;
            wgmma(sums[strip], a[strip][first + i], sheet_descriptor(b.x, offset),
                  i > 0 || !restart);
        }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void await_all_but_last_multiply() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

INLINE void await_multiplies(mma_sum (*sums)[STRIP_SUMS], int strips) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    EACH(strip, strips)
        EACH(i, STRIP_SUMS) asm volatile("" : SUM_OPERAND(sums[strip][i])::"memory");
}
