/* Running sums and maxima over a warp. */
#pragma once
#include "cuda/kernels/ptx.cuh"

/* Of this lane's value and those of the lanes before it. */
INLINE int running_sum(int value) {
    EACH(i, 5) {
        int before = __shfl_up_sync(ALL_LANES, value, 1 << i);
        if (lane_id() >= 1 << i) value += before;
    }
    return value;
}

/* Of the lanes before this one; 0 for the first. Values are not negative. */
INLINE int max_before(int value) {
    EACH(i, 5) value = max(value, __shfl_up_sync(ALL_LANES, value, 1 << i));
    value = __shfl_up_sync(ALL_LANES, value, 1);
    return lane_id() ? value : 0;
}
