/* Single instructions, by name. Shared memory is addressed by offsets into `shared`. */
#pragma once
#include "portable/base.h"

#define INLINE static __device__ __forceinline__
#define ALL_LANES 0xFFFFFFFFU

extern __shared__ __align__(1024) uint8_t shared[];

INLINE uint32_t shared_address(uint32_t offset) {
    return (uint32_t)__cvta_generic_to_shared(shared) + offset;
}

INLINE int lane_id() { return threadIdx.x % 32; }

/* The value, which the assembler would otherwise work out anew in each turn of a loop. */
INLINE uint32_t kept(uint32_t value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

/* True in one lane of the warp. The compiler then knows that a single thread goes on. */
INLINE bool elected() {
#if ARCH >= 90
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}"
                 : "=r"(chosen));
    return chosen;
#else
    return lane_id() == 0;
#endif
}

/* The byte of b:a that each nibble of `selector` names. */
INLINE uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(selector));
    return picked;
}

/* `sum` and the four products of their unsigned bytes. */
INLINE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

/* (a & mask) | set, which the compiler would split when both are constants. */
INLINE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t set) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(set));
    return result;
}

/* Two fp16 or bf16 values in one register. */
INLINE uint32_t round_pair(int dtype, float low, float high) {
    uint32_t pair;
    if (dtype == DTYPE_F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* From four fp16 values to four bytes. It saturates. */
INLINE uint32_t pairs_to_e4m3(uint32_t low, uint32_t high) {
    uint32_t bytes = 0;
#if ARCH >= 89
    asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2;"
        "mov.b32 %0, {a, b};}"
        : "=r"(bytes)
        : "r"(low), "r"(high));
#endif
    return bytes;
}

/* The assembler makes this a part of the instruction that uses it. */
INLINE uint32_t repeat_half(uint32_t pair, int half) {
    uint16_t halves[2];
    uint32_t repeated;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(repeated) : "h"(halves[half]));
    return repeated;
}

INLINE uint32_t fma_pairs(int dtype, uint32_t a, uint32_t b, uint32_t c) {
    uint32_t d;
    if (dtype == DTYPE_F16) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

INLINE uint32_t larger_bf16_pairs(uint32_t a, uint32_t b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE uint32_t multiply_pairs(int dtype, uint32_t a, uint32_t b) {
#if ARCH >= 90
    uint32_t d;
    if (dtype == DTYPE_F16) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    else asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    return d;
#else
    return fma_pairs(dtype, a, b, 0x80008000U);
#endif
}

INLINE void prefetch_line(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

/* Stores to global memory that stay predicated, where the compiler would branch around each. */
INLINE void store_word_if(bool wanted, void *to, uint32_t word) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"((int)wanted),
        "l"(to), "r"(word));
}

INLINE void store_half_if(bool wanted, void *to, uint32_t word) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"((int)wanted),
        "l"(to), "r"(word));
}

/* Matrices of 8 rows by 16 bytes. Lane i names row i % 8 of matrix i / 8, and gets word i % 4 of
 * row i / 4 of each. */
INLINE void load_2_matrices(uint32_t *words, uint32_t offset) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(shared_address(offset))
                 : "memory");
}

INLINE void load_4_matrices(uint32_t *words, uint32_t offset) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(offset))
                 : "memory");
}

/* With each matrix of 16-bit values transposed. */
INLINE void load_4_matrices_transposed(uint32_t *words, uint32_t offset) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(offset))
                 : "memory");
}

INLINE void copy_word(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE void sync_threads(int named_barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(named_barrier), "r"(threads) : "memory");
}

INLINE void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

/* Between barrier_init and a barrier's use by TMA or by another CTA. */
INLINE void publish_barriers() {
#if ARCH >= 90
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

INLINE void barrier_arrive(uint32_t barrier) {
    asm volatile(
        "{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier))
        : "memory");
}

#if ARCH >= 90
#define POLL_BARRIER "mbarrier.try_wait"
#else
#define POLL_BARRIER "mbarrier.test_wait"
#endif

INLINE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{.reg .pred done; again: " POLL_BARRIER ".parity.shared.b64 done, [%0], %1;"
                 "@!done bra again;}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* A whole warpgroup keeps only that many registers a thread, or grows to them. 0 does nothing. */
template <int count> INLINE void lend_registers() {
    if constexpr (count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count> INLINE void borrow_registers() {
    if constexpr (count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

/* PDL: a kernel that is launched to overlap its predecessor reads and writes no operand before
 * this. */
INLINE void await_previous_kernel() {
#if ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Only after that wait, so that no kernel overlaps the one two places back. */
INLINE void start_next_kernel() {
#if ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
