/* Writer: split-K over the CTAs of a cluster, which has one tile. Every accumulator fragment is
 * sent to the CTA that owns it. That adds them in the order of the ranks, its own in its turn, so
 * that a sum does not depend on who owns it. */
#pragma once
#include "cuda/kernels/ptx_hopper.cuh"
#include "cuda/kernels/writer.cuh"

#define OUTPUT_STAGES 0
#define RECEIVED WRITER_BARRIERS_AT

INLINE int first_owned(const product_arguments &p) { return blockIdx.y * p.owned_acc_fragments; }

INLINE void init_writer(const product_arguments &p) {
    int owned = max(0, min(p.owned_acc_fragments, ACC_FRAGMENTS - first_owned(p)));
    barrier_init(RECEIVED, 1);
    barrier_expect(RECEIVED, (p.split_k - 1) * owned * SLOT_BYTES);
}

/* Once this barrier is passed, every CTA of the cluster is running and ready to receive. */
INLINE void start_writer() { cluster_arrive(); }
INLINE void stop_writer(bool wrote) {
    if (!wrote) cluster_wait();
}

INLINE void serve_writer(const product_arguments &, const output_maps &) {}
INLINE void open_output_stage(const product_arguments &, const output_maps &, cursor, tile, int) {}

/* The inbox lies behind the ring: [each other CTA][each owned fragment]. */
INLINE uint32_t inbox(const product_arguments &p, int sender, int slot) {
    return RING_AT + p.stages * STAGE_BYTES + slot_offset(sender * p.owned_acc_fragments + slot);
}

/* Two numbers add alike in either order, so ranks 0 and 1 both start from their own sums. */
INLINE void add_in_rank_order(const product_arguments &p, int slot, total sums[4]) {
    int rank = blockIdx.y, sender = 0;
    if (rank > 1) {
        total before[4];
        EACH(i, 4) before[i] = EMPTY_SUM;
        KEEP_ROLLED
        for (; sender < rank; sender++) add_words(before, shared_words(inbox(p, sender, slot)));
        add_words(sums, as_words(before));
    }
    KEEP_ROLLED
    for (; sender < p.split_k - 1; sender++) add_words(sums, shared_words(inbox(p, sender, slot)));
}

INLINE void write_tile(const product_arguments &p, const epilogue &e, cursor &,
                       total totals[STRIPS][STRIP_SUMS]) {
    int rank = blockIdx.y, owner = 0, slot = 0;
    cluster_wait();
    EACH(f, ACC_FRAGMENTS) {
        if (owner != rank)
            send_words(owner, inbox(p, rank - (rank > owner), slot),
                       as_words(acc_fragment(totals, f)), RECEIVED);
        if (++slot == p.owned_acc_fragments) slot = 0, owner++;
    }
    barrier_wait(RECEIVED, 0);
    EACH(f, ACC_FRAGMENTS) {
        slot = f - first_owned(p);
        if (slot < 0 || slot >= p.owned_acc_fragments) continue;
        add_in_rank_order(p, slot, acc_fragment(totals, f));
        /* A gate and its partner have one owner. */
        if (!IS_GATED || f % 2) store_acc_fragment(p, e, f % OUTPUT_STRIPS, f / STRIPS, totals);
    }
}
