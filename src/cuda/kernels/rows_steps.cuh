/* What both kernels of the activation pass do to an octet of values. */
#pragma once
#include "cuda/kernels/rows_codes.cuh"
#include "portable/team.h"

/* Unless told that one CTA will do, Blackwell's assembler spills to fit two. */
#define ROWS_KERNEL(name)                                                                          \
    extern "C" __global__ void __launch_bounds__(MAX_ROW_THREADS, ARCH >= 100) name

/* The factors are aligned, and padded to whole octets. */
INLINE void scale_columns(const rows_job &job, const float *factors, int col, float values[8]) {
    if (col >= job.from.cols) return;
    octet_bytes octet;
    EACH(i, 2) move_16_bytes(octet.f32 + 4 * i, factors + col + 4 * i);
    EACH(i, 8) values[i] *= octet.f32[i];
}

/* The butterflies that stay inside a warp. */
INLINE void rotate_in_warp(float values[8]) {
    EACH(stage, 8) {
        int distance = 1 << stage;
        if (distance >= HADAMARD) break;
        float others[8];
        EACH(i, 8) {
            others[i] = distance < 8 ? values[(i ^ distance) % 8]
                                     : __shfl_xor_sync(ALL_LANES, values[i], distance / 8);
        }
        EACH(i, 8) {
            bool second = distance < 8 ? i & distance : lane_id() & distance / 8;
            values[i] = fmaf(values[i], second ? -1.0F : 1.0F, others[i]);
        }
    }
}

INLINE void normalize(float values[8]) {
    if (HADAMARD)
        EACH(i, 8) values[i] *= hadamard_factor(HADAMARD);
}

INLINE uint32_t largest_of(const float values[8]) {
    float largest = 0;
    EACH(i, 8) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
    return float_bits(largest);
}

/* From each thread's largest magnitude to the row's scale, which it also stores. */
INLINE float row_scale(const rows_job &job, int64_t row, uint32_t largest) {
    __shared__ uint32_t of_warps[32];
    uint32_t warps = blockDim.x / 32, *of_row = of_warps + threadIdx.y * warps;
    largest = team_max(largest, 32);
    if (warps > 1) {
        if (lane_id() == 0) of_row[threadIdx.x / 32] = largest;
        __syncthreads();
        largest = team_max(lane_id() < warps ? of_row[lane_id()] : 0, 32);
    }
    float scale = activation_scale(largest, X_CODES, job.fixed_scale);
    if (threadIdx.x == 0) *(float *)view_address(&job.scales, row, 0) = scale;
    return scale;
}

INLINE float block_scale(const rows_job &job, int64_t row, int col, const float values[8]) {
    float scale = activation_scale(team_max(largest_of(values), X_SCALE_COLS / 8), X_CODES, 0);
    if (col % X_SCALE_COLS == 0 && col < job.from.cols)
        *(float *)view_address(&job.scales, row, col / X_SCALE_COLS) = scale;
    return scale;
}

/* `scale` is the row's, where its blocks have none of their own. */
INLINE uint2 quantize_octet(const rows_job &job, int64_t row, int col, float scale,
                            const float values[8]) {
    float ratios[8];
    ratios_to(BLOCK_SCALES ? block_scale(job, row, col, values) : scale, !job.fixed_scale, values,
              ratios);
    return {four_codes(ratios), four_codes(ratios + 4)};
}

/* With the host's constants in it, the job's views take fewer instructions. */
INLINE rows_job specialized(rows_job job) {
    job.from.dtype = FROM_DTYPE;
    job.to.dtype = TO_DTYPE;
    job.to.col_stride = 1;
    job.scales.dtype = DTYPE_F32;
    return job;
}

/* Spare rows of the last CTA repeat the last row, so that they meet the barriers. */
INLINE uint32_t own_row(const rows_job &job) {
    return min(blockIdx.x * blockDim.y + threadIdx.y, (uint32_t)job.from.rows - 1);
}

/* The job with the arrays of the row's expert. The whole warp calls it. */
INLINE rows_job for_row(rows_job job, int row) {
    const routing &r = job.routing;
    uint32_t found = 0;
    int first = 0;
    for (; BY_EXPERT && first < r.experts; first += 32) {
        found = __ballot_sync(ALL_LANES, r.ends[min(first + lane_id(), r.experts - 1)] > row);
        if (found) break;
    }
    int64_t words = found ? (first + __ffs(found) - 1) * r.expert_bytes / 4 : 0;
    if (GATHERS) job.gather += words;
    if (SCALES_FIRST) job.first_factors += words;
    if (job.fixed_scale) job.fixed_scale += words;
    return job;
}

INLINE void await_operands(const rows_arguments &arguments) {
    await_previous_kernel();
    if (arguments.starts_product) start_next_kernel();
}
