/* Reductions over the lanes that share an item. They are of integers, so their order is free and
 * any size of team gives the same result. */
#ifndef NMM_PORTABLE_TEAM_H
#define NMM_PORTABLE_TEAM_H

#include "portable/base.h"

#ifdef __CUDACC_RTC__
PORTABLE uint32_t team_mask(int team) { return ~0U >> (32 - team) << (threadIdx.x % 32 & -team); }

PORTABLE uint32_t team_max(uint32_t value, int team) {
    if (team == 32) return __reduce_max_sync(~0U, value);
    for (int step = 1; step < team; step *= 2)
        value = max(value, __shfl_xor_sync(team_mask(team), value, step));
    return value;
}

PORTABLE uint64_t team_sum(uint64_t value, int team) {
    for (int step = 1; step < team; step *= 2)
        value += __shfl_xor_sync(team_mask(team), value, step);
    return value;
}

PORTABLE void team_sync(int team) { __syncwarp(team_mask(team)); }

PORTABLE void lower_atomically(uint64_t *word, uint64_t value) {
    if (value < *(volatile uint64_t *)word) atomicMin(word, value);
}
#else
PORTABLE uint32_t team_max(uint32_t value, int team) { return (void)team, value; }
PORTABLE uint64_t team_sum(uint64_t value, int team) { return (void)team, value; }
PORTABLE void team_sync(int team) { (void)team; }

// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it
PORTABLE void lower_atomically(uint64_t *word, uint64_t value) {
    uint64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (value < seen && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED,
                                                        __ATOMIC_RELAXED)) {
    }
}
#endif

PORTABLE uint32_t max_u32(uint32_t a, uint32_t b) { return a > b ? a : b; }

#endif
