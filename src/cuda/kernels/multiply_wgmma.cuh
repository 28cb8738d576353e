/* Multiplier: Hopper's wgmma, which reads X from shared memory and runs while the warps go on.
 * A fragment must not be decoded anew until the multiply that reads it has been awaited.
 * With A_FROM_SMEM it takes 8-bit weights from shared memory too. */
#pragma once
#include "cuda/kernels/fragments.cuh"
#include "cuda/kernels/wgmma.cuh"

/* From step `step` of a block on, with fragment `in_half`. */
template <int selector>
INLINE void multiply_step(mma_sum sums[STRIP_SUMS], half_fragments a, int in_half, int step,
                          const block_operands &b, int add) {
    int in_stage = b.first_step + (step & ~IS_SPARSE);
    int offset = in_stage / SWIZZLE_STEPS * SWIZZLE_TILE_BYTES + in_stage % SWIZZLE_STEPS * 32;
    uint64_t x = descriptor(b.x, offset, 16, 8 * SWIZZLE_BYTES, true);
#if A_FROM_SMEM
    wgmma_a w = describe_cells(a[0][0], 2 / MMA_STEPS * step * CELL_STRIDE);
#else
    wgmma_a w = a[in_half];
#endif
    wgmma<selector>(sums, w, x, b.rows, add, IS_SPARSE ? PLACES_IN(a) : 0);
}

/* For each of `strips` strips, sums (+)= a * X over `steps` steps of a half, from `first` on. */
INLINE void multiply(mma_sum (*sums)[STRIP_SUMS], half_fragments *a, int strips,
                     const block_operands &b, int half, int first, int steps, bool restart) {
    int first_mma = first / MMA_STEPS, count = steps / MMA_STEPS;
    EACH(strip, strips) {
        if (IS_SPARSE) pin(PLACES_IN(a[strip]));
        EACH(i, A_FROM_SMEM ? 0 : count)
            EACH(r, 4) pin(a[strip][first_mma + i][r]);
    }
    start_wgmmas();
    EACH(i, count)
        EACH(strip, strips) {
            int in_half = first_mma + i, step = half * HALF_STEPS + in_half * MMA_STEPS;
            bool adds = i > 0 || !restart;
            if (selector_of(in_half))
                multiply_step<SELECTS_PLACES>(sums[strip], a[strip], in_half, step, b, adds);
            else multiply_step<0>(sums[strip], a[strip], in_half, step, b, adds);
        }
    commit_wgmmas();
}

/* For reads of a stage that feed no wgmma, before it is released. */
INLINE void settle_reads() { fence_for_tma(); }

INLINE void await_all_but_last_multiply() { await_wgmmas<1>(); }

INLINE void await_multiplies(mma_sum (*sums)[STRIP_SUMS], int strips, int rows) {
    await_wgmmas<0>();
    EACH(strip, strips)
        EACH(i, STRIP_SUMS)
            if (2 * i < rows) pin_sum(sums[strip][i]);
}
