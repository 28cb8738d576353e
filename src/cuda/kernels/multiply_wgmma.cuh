/* Multiplier: Hopper's wgmma, which reads X from shared memory and runs while the warps go on.
 * A fragment must not be decoded anew until the multiply that reads it has been awaited.
 * With A_FROM_SMEM it takes 8-bit weights from shared memory too: cells are in its unswizzled
 * order. */
#pragma once
#include "cuda/kernels/fragments.cuh"
#include "cuda/kernels/mma_types.cuh"
#include "cuda/kernels/ptx_hopper.cuh"

#if IS_SPARSE
#define WGMMA "wgmma.mma_async.sp.sync.aligned.m64n"
#define WGMMA_PLACES , "r"(PLACES_IN(a)), "n"(selector)
#else
#define WGMMA "wgmma.mma_async.sync.aligned.m64n"
#define WGMMA_PLACES
#endif

#if MMA_IS_16_BIT
#define WGMMA_OPTIONS ", add, 1, 1, 0"
#elif MMA_IS_INTEGER
#define WGMMA_OPTIONS ", add"
#else
#define WGMMA_OPTIONS ", add, 1, 1"
#endif

#if A_FROM_SMEM
#define WGMMA_WEIGHTS "l"(w)
#else
#define WGMMA_WEIGHTS "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
#endif

#define SUM(i) SUM_OPERAND(sums[i])
#define WGMMA_IF_ROWS_ARE(count, places, add_place, ...)                                           \
    if (b.rows == count)                                                                           \
        asm volatile("{.reg .pred add; setp.ne.b32 add, " add_place                                \
                     ", 0;" WGMMA #count MMA_K MMA_TYPES " " places WGMMA_OPTIONS ";}"             \
                     : __VA_ARGS__                                                                 \
                     : WGMMA_WEIGHTS, "l"(x), "r"(add)WGMMA_PLACES);

/* Descriptors count in 16 bytes. `across` leads to the next 16 bytes of a row, and `down` to the
 * next 8 rows. */
INLINE uint64_t descriptor(uint32_t start, int offset, int across, int down, bool swizzled) {
    uint32_t origin = shared_address(0) >> 4 & 0x3FFF;
    uint32_t low = origin + start / 16 + (offset / 16 + (across >> 4 << 16));
    return low | (uint64_t)(down >> 4) << 32 | (uint64_t)swizzled << 62;
}

/* From step `step` of a block on, with fragment `in_half`. */
template <int selector>
INLINE void wgmma(mma_sum sums[STRIP_SUMS], half_fragments a, int in_half, int step,
                  const block_operands &b, int add) {
    int in_stage = b.first_step + (step & ~IS_SPARSE);
    int offset = in_stage / SWIZZLE_STEPS * SWIZZLE_TILE_BYTES + in_stage % SWIZZLE_STEPS * 32;
    uint64_t x = descriptor(b.x, offset, 16, 8 * SWIZZLE_BYTES, true);
#if A_FROM_SMEM
    uint64_t w =
        descriptor(a[0][0], 2 / MMA_STEPS * step * CELL_STRIDE, CELL_STRIDE, 8 * CELL_BYTES, false);
#else
    const uint32_t *w = a[in_half];
#endif
    EACH_WGMMA_SHAPE(WGMMA_IF_ROWS_ARE)
}

/* For each of `strips` strips, sums (+)= a * X over `steps` steps of a half, from `first` on. */
INLINE void multiply(mma_sum (*sums)[STRIP_SUMS], half_fragments *a, int strips,
                     const block_operands &b, int half, int first, int steps, bool restart) {
    /* Keeps the decoding ahead of the fence. */
    int first_mma = first / MMA_STEPS, count = steps / MMA_STEPS;
    EACH(strip, strips) {
        if (IS_SPARSE) asm volatile("" : "+r"(PLACES_IN(a[strip]))::"memory");
        EACH(i, A_FROM_SMEM ? 0 : count)
            EACH(r, 4) asm volatile("" : "+r"(a[strip][first_mma + i][r])::"memory");
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(i, count)
        EACH(strip, strips) {
            int in_half = first_mma + i, step = half * HALF_STEPS + in_half * MMA_STEPS;
            bool adds = i > 0 || !restart;
            if (selector_of(in_half))
                wgmma<SELECTS_PLACES>(sums[strip], a[strip], in_half, step, b, adds);
            else wgmma<0>(sums[strip], a[strip], in_half, step, b, adds);
        }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* For reads of a stage that feed no wgmma, before it is released. */
INLINE void settle_reads() { fence_for_tma(); }

INLINE void await_all_but_last_multiply() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

INLINE void await_multiplies(mma_sum (*sums)[STRIP_SUMS], int strips, int rows) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    EACH(strip, strips)
        EACH(i, STRIP_SUMS)
            if (2 * i < rows) asm volatile("" : SUM_OPERAND(sums[strip][i])::"memory");
}
