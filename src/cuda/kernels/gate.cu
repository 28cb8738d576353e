/* The activation and the gate, after a product whose tiles do not pair their columns. */
#include "cuda/kernels/contract.cuh"
#include "cuda/kernels/octet_grid.cuh"
#include "portable/gate.h"

extern "C" __global__ void gate(gate_job job) {
    job.flags = GATE, job.sums.dtype = DTYPE_F32, job.sums.col_stride = job.y.col_stride = 1;
    await_previous_kernel();
    start_next_kernel();
    EACH_OCTET(row, col, job.y) gate_octet(&job, row, col);
}
