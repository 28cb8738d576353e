/* The activation pass: a CTA takes blockDim.y rows at a time, and a thread an octet of one.
 *
 * `rows` does any job, and rows_held.cuh the usual ones faster. Loops run over whole warps, so
 * that lanes past the row's end join the shuffles.
 */
#include "cuda/kernels/contract.cuh"
#include "cuda/kernels/rows_held.cuh"

#define EACH_COLUMN(col, job)                                                                      \
    for (int col = 8 * threadIdx.x; col < round_up((job).from.cols, WARP_COLS);                    \
         col += 8 * blockDim.x)

INLINE void read_octet(const rows_job &job, int64_t row, int col, float values[8]) {
    if (GATHERS) {
        EACH(i, 8) {
            values[i] =
                col + i < job.from.cols ? view_float(&job.from, row, job.gather[col + i]) : 0;
        }
    } else {
        load_octet(&job.from, row, col, values);
    }
    if (SCALES_FIRST) scale_columns(job, job.first_factors, col, values);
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
    if (SCALES_LAST) scale_columns(job, job.last_factors, col, values);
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
        store_codes(job.to, row, col, quantize_octet(job, row, col, scale, values));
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

ROWS_KERNEL(rows)(rows_arguments arguments) {
    rows_job job = specialized(arguments.job);
    float *rotated =
        arguments.rotated ? arguments.rotated + blockIdx.x * job.from.cols : (float *)shared;
    int64_t row = own_row(job);
    await_operands(arguments);
    if (!dtype_is_float(FROM_DTYPE)) {
        EACH_COLUMN(col, job) store_codes(job.to, row, col, load_codes(job.from, row, col));
    } else if (HADAMARD > WARP_COLS) {
        for (; row < job.from.rows; row += gridDim.x) {
            rows_job own = for_row(job, row);
            rotate_row(own, row, rotated);
            if (X_CODES) quantize_row(own, row, rotated);
            else convert_row(own, row, rotated);
            __syncthreads();
        }
    } else if (!X_CODES) {
        convert_row(for_row(job, row), row, rotated);
    } else {
        quantize_row(for_row(job, row), row, rotated);
    }
}
