/* The steps of portable/moe.h. */
#include "cuda/kernels/contract.cuh"
#include "cuda/kernels/scan.cuh"
#include "portable/moe.h"

/* A counting sort by one CTA, which has a thread for each expert there can be. The order among an
 * expert's rows varies, but no row's result depends on its place. */
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS)
    route(const __grid_constant__ moe_job job) {
    __shared__ int counts[MAX_EXPERTS], of_warps[32];
    int picks = job.gathered.rows, own = threadIdx.x;
    counts[own] = 0;
    await_previous_kernel();
    start_next_kernel();
    __syncthreads();
    for (int pick = own; pick < picks; pick += MAX_EXPERTS) {
        int expert = expert_of_pick(&job, pick);
        job.pick_rows[pick] = expert < 0 ? -1 : atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    int count = counts[own], end = running_sum(count);
    if (lane_id() == 31) of_warps[own / 32] = end;
    __syncthreads();
    end += __shfl_sync(ALL_LANES, running_sum(of_warps[lane_id()]) - of_warps[lane_id()], own / 32);
    counts[own] = end - count;
    if (own < job.experts) job.ends[own] = end;
    __syncthreads();
    for (int pick = own; pick < picks; pick += MAX_EXPERTS) {
        int expert = expert_of_pick(&job, pick);
        if (expert >= 0) job.pick_rows[pick] += counts[expert];
    }
}

/* The grid is [CTAs that walk the rows, octets of a row]. */
INLINE void run_items(moe_job job, moe_step step) {
    job.x.dtype = job.gathered.dtype = job.first.dtype = job.activated.dtype = MOE_DTYPE;
    job.gathered.col_stride = job.first.col_stride = job.activated.col_stride = 1;
    const view *output = moe_step_output(&job, step);
    int col = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    await_previous_kernel();
    start_next_kernel();
    if (col >= output->cols) return;
    for (int row = blockIdx.x; row < output->rows; row += gridDim.x)
        run_moe_item(&job, step, row, col);
}

extern "C" __global__ void gather(moe_job job) { run_items(job, MOE_GATHER); }
extern "C" __global__ void activate(moe_job job) { run_items(job, MOE_ACTIVATE); }
extern "C" __global__ void combine(moe_job job) { run_items(job, MOE_COMBINE); }
