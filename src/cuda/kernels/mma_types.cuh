/* The parts of an MMA's name that mma.sync and wgmma share. */
#pragma once
#include "cuda/kernels/tile.cuh"

#if MMA_IS_16_BIT && !IS_SPARSE
#define MMA_K "k16"
#elif MMA_IS_16_BIT || (MMA_DTYPE != DTYPE_I4 && !IS_SPARSE)
#define MMA_K "k32"
#else
#define MMA_K "k64"
#endif

/* Of the sums, of A and of B. */
#if MMA_DTYPE == DTYPE_F16
#define MMA_TYPES ".f32.f16.f16"
#elif MMA_DTYPE == DTYPE_BF16
#define MMA_TYPES ".f32.bf16.bf16"
#elif MMA_DTYPE == DTYPE_E4M3
#define MMA_TYPES ".f32.e4m3.e4m3"
#elif MMA_DTYPE == DTYPE_I8
#define MMA_TYPES ".s32.s8.s8"
#else
#define MMA_TYPES ".s32.s4.s4"
#endif
