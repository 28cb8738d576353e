/* Hopper's wgmma: the instruction, its descriptors, and the waits for it. */
#pragma once
#include "cuda/kernels/mma_types.cuh"
#include "cuda/kernels/ptx_hopper.cuh"

#if IS_SPARSE
#define WGMMA "wgmma.mma_async.sp.sync.aligned.m64n"
#define WGMMA_PLACES , "r"(places), "n"(selector)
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
typedef uint64_t wgmma_a;
#define WGMMA_A "l"(a)
#else
typedef const uint32_t *wgmma_a;
#define WGMMA_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#endif

#define SUM(i) SUM_OPERAND(sums[i])
#define WGMMA_IF_ROWS_ARE(count, operands, add_place, ...)                                         \
    if (rows == count)                                                                             \
        asm volatile("{.reg .pred add; setp.ne.b32 add, " add_place                                \
                     ", 0;" WGMMA #count MMA_K MMA_TYPES " " operands WGMMA_OPTIONS ";}"           \
                     : __VA_ARGS__                                                                 \
                     : WGMMA_A, "l"(b), "r"(add)WGMMA_PLACES);

/* Descriptors count in 16 bytes. `across` leads to the next 16 bytes of a row, and `down` to the
 * next 8 rows. */
INLINE uint64_t descriptor(uint32_t start, int offset, int across, int down, bool swizzled) {
    uint32_t origin = shared_address(0) >> 4 & 0x3FFF;
    uint32_t low = origin + start / 16 + (offset / 16 + (across >> 4 << 16));
    return low | (uint64_t)(down >> 4) << 32 | (uint64_t)swizzled << 62;
}

/* A step of a block of 8-bit weights: its cells are in wgmma's unswizzled order. */
INLINE uint64_t describe_cells(uint32_t block, int offset) {
    return descriptor(block, offset, CELL_STRIDE, 8 * CELL_BYTES, false);
}

/* sums (+)= a * b, where `b` has `rows` rows, a constant. */
template <int selector = 0>
INLINE void wgmma(mma_sum *sums, wgmma_a a, uint64_t b, int rows, int add, uint32_t places = 0) {
    EACH_WGMMA_SHAPE(WGMMA_IF_ROWS_ARE);
}

/* Keeps what makes the register ahead of the next fence. */
INLINE void pin(uint32_t &operand) { asm volatile("" : "+r"(operand)::"memory"); }

INLINE void start_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* All but that many commits. */
template <int left> INLINE void await_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(left) : "memory");
}

/* Keeps the uses of the sum behind the last wait. */
INLINE void pin_sum(mma_sum &sum) { asm volatile("" : SUM_OPERAND(sum)::"memory"); }
