/* The instructions that came with Hopper: TMA, clusters, and barriers that count bytes. */
#pragma once
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/ptx.cuh"

INLINE void barrier_arrive_many(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

/* Arrives, and makes the phase last until that many bytes have landed too. */
INLINE void barrier_expect(uint32_t barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Between a thread's use of shared memory and TMA's. */
INLINE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void prefetch_map(const tensor_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

INLINE void prefetch_bytes(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

INLINE void load_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

/* What lies outside the map arrives as zeros. */
INLINE void load_box(uint32_t to, const tensor_map *map, int byte, int row, int swizzle_tile,
                     uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(map), "r"(byte), "r"(row), "r"(swizzle_tile), "r"(shared_address(barrier))
                 : "memory");
}

/* The inverse of store_box. */
INLINE void fetch_box(uint32_t to, const tensor_map *map, int row, int col, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(map), "r"(col), "r"(row), "r"(shared_address(barrier))
                 : "memory");
}

INLINE void store_box(const tensor_map *map, int row, int col, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
        "r"(col), "r"(row), "r"(shared_address(from))
        : "memory");
}

/* Returns when the thread's stores no longer need their shared memory. */
INLINE void await_boxes_read() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* The inverse of load_4_matrices. */
INLINE void store_4_matrices(uint32_t offset, const uint32_t words[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(offset)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

/* With each matrix of 16-bit values transposed. */
INLINE void store_4_matrices_transposed(uint32_t offset, const uint32_t words[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(offset)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

/* Every thread of the cluster does each of these once: a warp that leaves early hangs the rest. */
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/* Writes 16 bytes into another CTA's shared memory, and counts them on its barrier. */
INLINE void send_words(int rank, uint32_t to, uint4 words, uint32_t barrier) {
    asm volatile("{.reg .b32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                 " [to], {%3, %4, %5, %6}, [barrier];}" ::"r"(rank),
                 "r"(shared_address(to)), "r"(shared_address(barrier)), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
}
