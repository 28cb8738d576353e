/* The activation pass: a CTA takes a row at a time, and a thread an octet.
 *
 * The host defines FROM_DTYPE, TO_DTYPE, X_CODES, CODE_FORM, GATHERS, SCATTERS, HADAMARD and
 * BLOCK_SCALES. Loops run over whole warps, so that lanes past the row's end join the shuffles.
 */
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/rows_codes.cuh"
#include "portable/team.h"

#define EACH_COLUMN(col, job)                                                                      \
    for (int col = 8 * threadIdx.x; col < round_up((job).from.cols, WARP_COLS);                    \
         col += 8 * blockDim.x)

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
            bool second = (8 * lane_id() + i) & distance;
            values[i] = others[i] + (second ? -values[i] : values[i]);
        }
    }
}

INLINE void read_octet(const rows_job &job, int64_t row, int col, float values[8]) {
    if (GATHERS) {
        EACH(i, 8) {
            values[i] =
                col + i < job.from.cols ? view_float(&job.from, row, job.gather[col + i]) : 0;
        }
    } else {
        load_octet(&job.from, row, col, values);
    }
    rotate_in_warp(values);
}

/* A longer rotation goes on in `rotated`, which holds the row. */
INLINE void rotate_row(const rows_job &job, int64_t row, float *rotated) {
    __syncthreads();
    EACH_COLUMN(col, job) {
        octet_bytes octet;
        read_octet(job, row, col, octet.f32);
        EACH(i, 2) move_16_bytes(rotated + col + 4 * i, octet.f32 + 4 * i);
    }
    for (int distance = WARP_COLS; distance < HADAMARD; distance *= 2) {
        __syncthreads();
        for (int i = 4 * threadIdx.x; i < job.from.cols / 2; i += 4 * blockDim.x) {
            float4 *first = (float4 *)(rotated + 2 * i - (i & (distance - 1)));
            float4 *second = first + distance / 4, a = *first, b = *second;
            *first = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
            *second = {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w};
        }
    }
    __syncthreads();
}

/* An octet, gathered and rotated. */
INLINE void octet_in_basis(const rows_job &job, int64_t row, int col, const float *rotated,
                           float values[8]) {
    if (HADAMARD > WARP_COLS) {
        octet_bytes octet;
        EACH(i, 2) move_16_bytes(octet.f32 + 4 * i, rotated + col + 4 * i);
        EACH(i, 8) values[i] = octet.f32[i];
    } else {
        read_octet(job, row, col, values);
    }
    if (HADAMARD)
        EACH(i, 8) values[i] *= hadamard_factor(HADAMARD);
}

INLINE uint32_t largest_of(const float values[8]) {
    uint32_t largest = 0;
    EACH(i, 8) largest = max(largest, magnitude_bits(values[i]));
    return largest;
}

INLINE uint32_t largest_in_row(const rows_job &job, int64_t row, const float *rotated) {
    __shared__ uint32_t of_warps[32];
    uint32_t largest = 0;
    EACH_COLUMN(col, job) {
        float values[8];
        octet_in_basis(job, row, col, rotated, values);
        largest = max(largest, largest_of(values));
    }
    largest = team_max(largest, 32);
    if (row != blockIdx.x) __syncthreads();
    if (lane_id() == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    return team_max(lane_id() < blockDim.x / 32 ? of_warps[lane_id()] : 0, 32);
}

INLINE void quantize_row(const rows_job &job, int64_t row, const float *rotated) {
    float scale = 0;
    if (!BLOCK_SCALES) {
        scale = activation_scale(largest_in_row(job, row, rotated), X_CODES, job.fixed_scale);
        if (threadIdx.x == 0) *(float *)view_address(&job.scales, row, 0) = scale;
    }
    EACH_COLUMN(col, job) {
        float values[8];
        octet_in_basis(job, row, col, rotated, values);
        if (BLOCK_SCALES) {
            scale = activation_scale(team_max(largest_of(values), X_SCALE_COLS / 8), X_CODES, 0);
            if (col % X_SCALE_COLS == 0 && col < job.from.cols)
                *(float *)view_address(&job.scales, row, col / X_SCALE_COLS) = scale;
        }
        uint32_t words[2] = {};
        EACH(i, 8)
            words[i / 4] |= (uint32_t)activation_code(values[i], scale, X_CODES) << i % 4 * 8;
        store_codes(job.to, row, col, {words[0], words[1]});
    }
}

INLINE void convert_row(const rows_job &job, int64_t row, const float *rotated) {
    EACH_COLUMN(col, job) {
        float values[8];
        octet_in_basis(job, row, col, rotated, values);
        if (!SCATTERS) store_octet(&job.to, row, col, values);
        EACH(i, SCATTERS ? 8 : 0) {
            if (col + i < job.to.cols)
                store_float(job.to.data, TO_DTYPE, view_index(&job.to, row, job.scatter[col + i]),
                            values[i]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(1024) rows(rows_arguments arguments) {
    rows_job &job = arguments.job;
    job.from.dtype = FROM_DTYPE;
    job.to.dtype = TO_DTYPE;
    job.to.col_stride = 1;
    job.scales.dtype = DTYPE_F32;
    float *rotated =
        arguments.rotated ? arguments.rotated + blockIdx.x * job.from.cols : (float *)shared;
    await_previous_kernel();
    for (int64_t row = blockIdx.x; row < job.from.rows; row += gridDim.x) {
        if (!dtype_is_float(FROM_DTYPE)) {
            EACH_COLUMN(col, job) store_codes(job.to, row, col, load_codes(job.from, row, col));
            continue;
        }
        if (HADAMARD > WARP_COLS) rotate_row(job, row, rotated);
        if (X_CODES) quantize_row(job, row, rotated);
        else convert_row(job, row, rotated);
    }
}
