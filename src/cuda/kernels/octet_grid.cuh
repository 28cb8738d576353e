/* For a grid of [CTAs that walk the rows, octets of a row], as octet_grid() of cuda/gpu.h gives. */
#pragma once
#include "cuda/kernels/ptx.cuh"

INLINE int octet_column() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

#define EACH_OCTET(row, col, matrix)                                                               \
    for (int row = blockIdx.x, col = octet_column(); row < (matrix).rows && col < (matrix).cols;   \
         row += gridDim.x)
