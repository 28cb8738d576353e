/* Y = X * W^T + bias: the one main loop, for every scheme and every GPU.
 *
 * The host names six parts, each a file with the same functions as its alternatives:
 *   LOADER      load_*      fills the ring of stages from global memory
 *   FEEDER      feed_*      adds to them what the loader cannot; most kernels leave it out
 *   DECODER     decode_*    turns codes into the MMA's operands
 *   MULTIPLIER  multiply_*  runs the MMAs
 *   SUMMER      sum_*       adds their results along K
 *   WRITER      write_*     gets the totals to Y
 * Consumer warps come first in the CTA. The loader's follow, then the writer's and the feeder's.
 */
#include FEEDER
#include LOADER
#include WRITER

INLINE bool is_feeder(int warp) {
    return FEEDER_THREADS && warp >= (THREADS - FEEDER_THREADS) / 32;
}

INLINE void fill_ring(const product_arguments &p, const tensor_map *x_map, bool feeds) {
    cursor c = {};
    EACH_TILE(index, p) {
        tile t = locate_tile(p, index);
        KEEP_ROLLED
        for (int block = first_block(p); block < end_block(p); block += STAGE_BLOCKS) {
            if (feeds) {
                feed_stage(p, c, t, block);
            } else {
                await_empty(c);
                load_stage(p, x_map, c, t, block, min(STAGE_BLOCKS, end_block(p) - block));
            }
            advance(c, p);
        }
        EACH(output, OUTPUT_STAGES) {
            await_empty(c);
            barrier_arrive(full_barrier(c.stage));
            advance(c, p);
        }
    }
    if (feeds ? FEEDS_X : LOADER_COPIES) await_own_copies();
}

INLINE void skip_stages(const product_arguments &p, cursor &c, int blocks) {
    KEEP_ROLLED
    for (; blocks > 0; blocks -= STAGE_BLOCKS) {
        await_full(c);
        release_stage(c.stage);
        advance(c, p);
    }
}

/* With LAGS, a stage may still be in use until the next one's first span is under way. */
INLINE void sum_tile(const product_arguments &p, seat s, lane_places lane, const decoder &d,
                     cursor &c, total totals[STRIPS][STRIP_SUMS]) {
    int own = s.group_k * RUN, left = end_block(p) - first_block(p) - own, previous = -1;
    KEEP_ROLLED
    for (; left > 0; left -= STAGE_BLOCKS) {
        acquire_stage(c);
        EACH(r, RUN) {
            if (r > 0 && r >= left) break;
            block_operands b = {
                stage_offset(c) + own * BLOCK_STEPS / SHEET_STEPS * SHEET_BYTES, r * BLOCK_STEPS,
                stage_offset(c) + stage_weights(s.group_n * STRIPS) + (own + r) * BLOCK_BYTES, lane,
                stage_offset(c) + stage_x_scales(own + r)};
            load_weight_scales(b);
            EACH(span, BLOCK_SPANS) {
                add_span(d, b, span, totals);
                if (LAGS && r == 0 && span == 0 && previous >= 0) release_stage(previous);
            }
        }
        if (!LAGS) release_stage(c.stage);
        previous = c.stage;
        advance(c, p);
    }
    finish_totals(totals);
    if (LAGS && previous >= 0) release_stage(previous);
    if (GROUPS_K > 1) skip_stages(p, c, left + own); /* a short last one has nothing for some */
}

/* The groups that shared K add their totals into the first group's, in order. */
INLINE void join_groups(seat s, bool first_tile, total totals[STRIPS][STRIP_SUMS]) {
    if (!first_tile) sync_consumers();
    EACH(q, QUADS) {
        if (s.group_k > 0)
            *(uint4 *)(shared + JOIN_AT + quad_offset((s.group_k - 1) * QUADS + q)) =
                quad_words(totals[q % STRIPS] + q / STRIPS * 4);
    }
    sync_consumers();
    if (s.group_k > 0) return;
    EACH(slot, (GROUPS_K - 1) * QUADS) {
        int q = slot % QUADS;
        add_shared_quad(totals[q % STRIPS] + q / STRIPS * 4, JOIN_AT + quad_offset(slot));
    }
}

INLINE void run_consumer(const product_arguments &p, seat s) {
    decoder d = make_decoder(p);
    lane_places lane = places_of(s);
    cursor c = {};
    EACH_TILE(index, p) {
        tile t = locate_tile(p, index);
        requested_terms terms = request_terms(p, t, s);
        total totals[STRIPS][STRIP_SUMS] = {};
        if (sits_out(t, s)) skip_stages(p, c, p.col_blocks);
        else sum_tile(p, s, lane, d, c, totals);
        if (GROUPS_K > 1) join_groups(s, index == blockIdx.x, totals);
        if (s.group_k == 0) write_tile(p, make_epilogue(p, t, s, terms), c, totals);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS)
    product(const __grid_constant__ product_arguments p, const __grid_constant__ tensor_map x_map,
            const __grid_constant__ tensor_map y_map) {
    int warp = warp_id();
    if (warp == CONSUMER_WARPS && elected()) prefetch_operands(p, &x_map);
    if (warp == 3 && elected()) prefetch_constants(p);
    if (warp == 0 && elected()) init_barriers(FULL_AT, LOADER_ARRIVALS + FEEDER_THREADS);
    if (warp == 1 && elected()) init_barriers(EMPTY_AT, CONSUMER_ARRIVALS);
    if (warp == 2 && elected()) init_writer(p);
    publish_barriers();
    __syncthreads();
    start_writer();

    if (warp >= CONSUMER_WARPS) {
#if CONSUMER_REGISTERS
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(HELPER_REGISTERS));
#endif
        await_previous_kernel();
        start_next_kernel();
        if (is_loader(warp)) fill_ring(p, &x_map, false);
        if (is_feeder(warp)) fill_ring(p, &x_map, true);
        if (warp == CONSUMER_WARPS + 1 && elected()) serve_writer(p, &y_map);
        __syncwarp();
        stop_writer(false);
    } else {
#if CONSUMER_REGISTERS
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
#endif
        await_previous_kernel();
        start_next_kernel();
        seat s = seat_of(warp);
        run_consumer(p, s);
        stop_writer(s.group_k == 0);
    }
}
