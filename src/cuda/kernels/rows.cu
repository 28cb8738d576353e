/* The activation pass: a CTA takes blockDim.y rows at a time, and a thread an octet of one.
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

INLINE void normalize(float values[8]) {
    if (HADAMARD)
        EACH(i, 8) values[i] *= hadamard_factor(HADAMARD);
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
    normalize(values);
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

INLINE void quantize_octet(const rows_job &job, int64_t row, int col, float scale,
                           const float values[8]) {
    float ratios[8];
    ratios_to(BLOCK_SCALES ? block_scale(job, row, col, values) : scale, !job.fixed_scale, values,
              ratios);
    store_codes(job.to, row, col, {four_codes(ratios), four_codes(ratios + 4)});
}

INLINE void quantize_row(const rows_job &job, int64_t row, const float *rotated) {
    uint32_t largest = 0;
    float values[8];
    if (!BLOCK_SCALES)
        EACH_COLUMN(col, job) {
            octet_in_basis(job, row, col, rotated, values);
            largest = max(largest, largest_of(values));
        }
    float scale = BLOCK_SCALES ? 0 : row_scale(job, row, largest);
    EACH_COLUMN(col, job) {
        octet_in_basis(job, row, col, rotated, values);
        quantize_octet(job, row, col, scale, values);
    }
}

/* The usual row is aligned and fits in registers, so all its loads can be under way at once. */
INLINE void quantize_held_row(const rows_job &job, int64_t row) {
    octet_bytes held[HELD_OCTETS] = {};
    int cols = job.from.cols, first = 8 * threadIdx.x, step = 8 * blockDim.x;
    int warps_end = round_up(cols, WARP_COLS);
    EACH(i, HELD_OCTETS) {
        if (first + i * step < cols) fetch_octet(&job.from, row, first + i * step, &held[i]);
    }
    uint32_t largest = 0;
    float values[HELD_OCTETS][8];
    EACH(i, HELD_OCTETS) {
        if (first + i * step >= warps_end) break;
        widen_octet(FROM_DTYPE, &held[i], values[i]);
        rotate_in_warp(values[i]);
        normalize(values[i]);
        largest = max(largest, largest_of(values[i]));
    }
    float scale = BLOCK_SCALES ? 0 : row_scale(job, row, largest);
    start_next_kernel();
    EACH(i, HELD_OCTETS) {
        if (first + i * step >= warps_end) break;
        quantize_octet(job, row, first + i * step, scale, values[i]);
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
    if (arguments.starts_product) start_next_kernel();
    /* Spare rows of the last CTA repeat the last row, so that they meet the barriers. */
    int64_t row = smaller((int64_t)blockIdx.x * blockDim.y + threadIdx.y, job.from.rows - 1);
    if (!dtype_is_float(FROM_DTYPE)) {
        EACH_COLUMN(col, job) store_codes(job.to, row, col, load_codes(job.from, row, col));
    } else if (HADAMARD > WARP_COLS) {
        for (; row < job.from.rows; row += gridDim.x) {
            rotate_row(job, row, rotated);
            if (X_CODES) quantize_row(job, row, rotated);
            else convert_row(job, row, rotated);
            __syncthreads();
        }
    } else if (!X_CODES) {
        convert_row(job, row, rotated);
    } else if (!GATHERS && arguments.holds_rows) {
        quantize_held_row(job, row);
    } else {
        quantize_row(job, row, rotated);
    }
}
