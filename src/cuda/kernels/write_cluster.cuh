/* Writer: the CTAs of a cluster share K, and each cluster has one tile. Every quad is sent to the
 * CTA that owns it, which adds the parts in a fixed order and stores the result. */
#pragma once
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/ptx_hopper.cuh"

#define OUTPUT_STAGES 0
#define RECEIVED WRITER_BARRIERS_AT

INLINE int first_owned(const product_arguments &p) { return blockIdx.y * p.owned_quads; }

INLINE void init_writer(const product_arguments &p) {
    int owned = max(0, min(p.owned_quads, QUADS - first_owned(p)));
    barrier_init(RECEIVED, 1);
    barrier_expect(RECEIVED, (p.parts - 1) * owned * OUTPUT_THREADS * QUAD_BYTES);
}

/* Once this barrier is passed, every CTA of the cluster is running and ready to receive. */
INLINE void start_writer() { cluster_arrive(); }
INLINE void stop_writer(bool wrote) {
    if (!wrote) cluster_wait();
}

INLINE void serve_writer(const product_arguments &, const tensor_map *) {}

/* The inbox lies behind the ring: [each other CTA][each owned quad]. */
INLINE uint32_t inbox(const product_arguments &p, int sender, int slot) {
    return RING_AT + p.stages * STAGE_BYTES + quad_offset(sender * p.owned_quads + slot);
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &,
                       total totals[STRIPS][STRIP_SUMS]) {
    int rank = blockIdx.y, owner = 0, slot = 0;
    cluster_wait();
    EACH(q, QUADS) {
        if (owner != rank)
            send_words(owner, inbox(p, rank - (rank > owner), slot),
                       quad_words(totals[q % STRIPS] + q / STRIPS * 4), RECEIVED);
        if (++slot == p.owned_quads) slot = 0, owner++;
    }
    barrier_wait(RECEIVED, 0);
    EACH(q, QUADS) {
        slot = q - first_owned(p);
        if (slot < 0 || slot >= p.owned_quads) continue;
        total *quad = totals[q % STRIPS] + q / STRIPS * 4;
        KEEP_ROLLED
        for (int sender = 0; sender < p.parts - 1; sender++)
            add_shared_quad(quad, inbox(p, sender, slot));
        store_quad(p, e, q % STRIPS, q / STRIPS, quad);
    }
}
