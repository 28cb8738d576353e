/* This folder is compiled twice, as C for the CPU and by NVRTC for the GPU, which is how both get
 * the same bytes. Neither compiler may fuse a multiply with an add. */
#ifndef NMM_PORTABLE_BASE_H
#define NMM_PORTABLE_BASE_H

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
#define PORTABLE static __device__ __forceinline__
#define SELDOM_ON_GPU static __device__ __noinline__ /* keeps the usual path in few cache lines */
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")
#else
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#ifdef NMM_SANITIZED /* inlined and unrolled, the checks would take minutes to compile */
#define PORTABLE static inline __attribute__((unused))
#define UNROLL
#else
#define PORTABLE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define SELDOM_ON_GPU PORTABLE
#define KEEP_ROLLED _Pragma("GCC unroll 1")
#endif

/* A loop with a constant count, unrolled so that the arrays it indexes stay in registers. */
#define EACH(i, count)                                                                             \
    UNROLL for (int i = 0; i < (count); i++) // NOLINT(bugprone-macro-parentheses)

/* nmm_dtype's values, as macros that device code can test with #if. */
#define DTYPE_F32 1
#define DTYPE_F16 2
#define DTYPE_BF16 3
#define DTYPE_E4M3 4
#define DTYPE_I8 5
#define DTYPE_I4 6
#define DTYPE_U8 7
#define DTYPE_I32 8
#define DTYPE_E8M0 9 /* a power of two, as a biased exponent; callers give it as NMM_U8 */

PORTABLE int dtype_bits(int dtype) {
    if (dtype == DTYPE_F32 || dtype == DTYPE_I32) return 32;
    if (dtype == DTYPE_F16 || dtype == DTYPE_BF16) return 16;
    return dtype == DTYPE_I4 ? 4 : 8;
}

PORTABLE bool dtype_is_float(int dtype) {
    return dtype == DTYPE_F32 || dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

PORTABLE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PORTABLE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
PORTABLE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
PORTABLE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

#endif
