/* Runs the items of a weight job. With the host's constants, the portable code folds to one case.
 */
#include "cuda/kernels/contract.cuh"
#include "portable/weight_items.h"

extern "C" __global__ void __launch_bounds__(THREADS, 4) weights(weight_job given, int64_t items) {
    /* NVRTC would fold an argument's members only after seconds of unrolling every case. */
    weight_job job = given;
    job.dense.dtype = DENSE_DTYPE;
    job.layout.bits = BITS;
    job.layout.values = VALUES;
    job.layout.order = ORDER;
    job.layout.is_e2m1 = IS_E2M1;
    job.layout.is_sparse = IS_SPARSE;
    int team_bits = __ffs(job.team) - 1;
    int64_t thread = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    int64_t teams = (int64_t)gridDim.x * THREADS >> team_bits;
    for (int64_t item = thread >> team_bits; item < items; item += teams)
        run_weight_task(&job, TASK, item, threadIdx.x & (job.team - 1));
}
