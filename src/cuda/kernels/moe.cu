/* The steps of portable/moe.h. */
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/contract.cuh"
#include "cuda/kernels/octet_grid.cuh"
#include "cuda/kernels/scan.cuh"
#include "portable/moe.h"

/* Of the thread's next picks, from `first` on. */
INLINE void read_experts(const moe_job &job, int first, int experts[PICKS_AT_ONCE]) {
    EACH(i, PICKS_AT_ONCE) {
        int pick = first + i * MAX_EXPERTS, last = job.gathered.rows - 1;
        int expert = expert_of_pick(&job, min(pick, last));
        experts[i] = pick <= last ? expert : -1;
    }
}

/* A counting sort by one CTA, which has a thread for each expert there can be. The order among an
 * expert's rows varies, but no row's result depends on its place. */
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS)
    route(const __grid_constant__ moe_job job) {
    __shared__ int counts[MAX_EXPERTS], of_warps[32];
    int picks = job.gathered.rows, own = threadIdx.x, experts[PICKS_AT_ONCE];
    counts[own] = 0;
    await_previous_kernel();
    start_next_kernel();
    __syncthreads();
    for (int first = own; first < picks; first += PICKS_AT_ONCE * MAX_EXPERTS) {
        read_experts(job, first, experts);
        EACH(i, PICKS_AT_ONCE)
            if (experts[i] >= 0) atomicAdd(&counts[experts[i]], 1);
    }
    __syncthreads();
    int count = counts[own], end = running_sum(count);
    if (lane_id() == 31) of_warps[own / 32] = end;
    __syncthreads();
    end += __shfl_sync(ALL_LANES, running_sum(of_warps[lane_id()]) - of_warps[lane_id()], own / 32);
    counts[own] = end - count;
    if (own < job.experts) job.ends[own] = end;
    __syncthreads();
    for (int first = own; first < picks; first += PICKS_AT_ONCE * MAX_EXPERTS) {
        if (picks > PICKS_AT_ONCE * MAX_EXPERTS) read_experts(job, first, experts);
        EACH(i, PICKS_AT_ONCE) {
            int pick = first + i * MAX_EXPERTS;
            if (pick < picks)
                job.pick_rows[pick] = experts[i] < 0 ? -1 : atomicAdd(&counts[experts[i]], 1);
        }
    }
}

INLINE void start_step(moe_job &job) {
    job.x.dtype = job.gathered.dtype = MOE_DTYPE;
    job.weights.dtype = WEIGHTS_DTYPE;
    job.gathered.col_stride = job.y.col_stride = 1;
    await_previous_kernel();
    start_next_kernel();
}

extern "C" __global__ void gather(moe_job job) {
    start_step(job);
    EACH_OCTET(token, col, job.y) gather_octet(&job, token, col);
}

/* Few picks need no sort, and so one kernel less: each warp counts the picks that come before its
 * own. A further row of CTAs counts those up to each expert. */
extern "C" __global__ void route_and_gather(moe_job job) {
    __shared__ uint32_t experts[MOST_UNSORTED_PICKS]; /* none comes last */
    int picks = job.gathered.rows, own = blockIdx.x, k = job.ids.cols, col = octet_column(),
        before = 0;
    bool gathers = own < picks && col < job.x.cols;
    float values[8];
    start_step(job);
    if (gathers) load_octet(&job.x, own / k, col, values);
    for (int pick = threadIdx.x; pick < picks; pick += blockDim.x)
        experts[pick] = expert_of_pick(&job, pick);
    __syncthreads();
    if (own == picks) {
        for (int e = blockIdx.y * blockDim.x + threadIdx.x; e < job.experts;
             e += gridDim.y * blockDim.x) {
            int end = 0;
            for (int pick = 0; pick < picks; pick++) end += experts[pick] <= e;
            job.ends[e] = end;
        }
        return;
    }
    for (int pick = lane_id(); pick < picks; pick += 32)
        before += experts[pick] < experts[own] || (experts[pick] == experts[own] && pick < own);
    int row = __reduce_add_sync(ALL_LANES, before);
    if (experts[own] >= job.experts) row = -1;
    if (col == 0) job.pick_rows[own] = row;
    if (gathers) place_octet(&job, own / k, own % k, row, col, values);
}

extern "C" __global__ void combine(moe_job job) {
    start_step(job);
    EACH_OCTET(token, col, job.y) combine_octet(&job, token, col);
}
