/* Y = X * W^T + bias: the one main loop, for every scheme and every GPU. Read contract.cuh first,
 * for the host's constants and the parts that it names, and then tile.cuh. */
#include "cuda/kernels/contract.cuh"
#include SCHEDULER

#define EACH_TILE(w, p) for (walk w = start_walk(p); has_tile(p, w); w = step(p, w))

#include FEEDER
#include LOADER
#include WRITER
#include "cuda/kernels/turns.cuh"

INLINE bool is_feeder(int warp) {
    return FEEDER_THREADS && warp >= (THREADS - FEEDER_THREADS) / 32;
}

INLINE void fill_chain(const product_arguments &p, const input_maps &x_maps, bool feeds, tile t,
                       int chain, cursor &c) {
    KEEP_ROLLED
    for (int block = t.first_block + chain; block < t.end_block; block += STAGE_STRIDE) {
        if (feeds) {
            feed_stage(p, c, t, block);
        } else {
            await_empty(c);
            load_stage(p, x_maps, c, t, block, min(STAGE_BLOCKS, t.end_block - block));
        }
        advance(c, p);
    }
}

INLINE void fill_ring(const product_arguments &p, const input_maps &x_maps,
                      const output_maps &y_maps, bool feeds) {
    cursor c = {};
    EACH_TILE(w, p) {
        tile t = tile_at(p, w);
        KEEP_ROLLED
        for (int chain = 0; chain < CHAIN_TURNS; chain++) fill_chain(p, x_maps, feeds, t, chain, c);
        if (t.pauses) continue;
        EACH(output, OUTPUT_STAGES) {
            await_empty(c);
            if (feeds) barrier_arrive(full_barrier(c.stage));
            else open_output_stage(p, y_maps, c, t, output);
            advance(c, p);
        }
    }
    if (feeds || LOADER_COPIES) await_own_copies();
}

INLINE void skip_stages(const product_arguments &p, cursor &c, int blocks) {
    KEEP_ROLLED
    for (; blocks > 0; blocks -= STAGE_BLOCKS) {
        await_full(c);
        release_stage(c.stage);
        advance(c, p);
    }
}

/* Block `i` of those that the warp takes from a stage, which start at its block `own`. */
INLINE block_operands operands_in(cursor c, tile t, warp_coord warp, lane_places lane, int own,
                                  int i, int rows) {
    uint32_t stage = stage_offset(c);
    return {stage + own * BLOCK_STEPS / SWIZZLE_STEPS * SWIZZLE_TILE_BYTES,
            i * BLOCK_STEPS,
            stage + stage_weights(first_block_of(warp)) + (own + i) * BLOCK_BYTES,
            lane,
            stage + stage_x_scales(own + i),
            rows,
            t.blocks - first_block_of(warp)};
}

/* The main loop. Without turns, a warpgroup has one chain of MMAs: all its blocks of the tile. */
INLINE void sum_chain(const product_arguments &p, tile t, int rows, int chain, warp_coord warp,
                      lane_places lane, const decoder &d, const tile_lifts &lifts, cursor &c,
                      total totals[STRIPS][STRIP_SUMS]) {
    int own = warp.warpgroup_k * K_BLOCKS_PER_WARPGROUP;
    int left = t.end_block - t.first_block - chain - own, previous = -1;
#pragma unroll UNROLLED_STAGES
    for (; left > 0; left -= STAGE_STRIDE) {
        acquire_stage(c);
        EACH(i, K_BLOCKS_PER_WARPGROUP) {
            if (i > 0 && i >= left) break;
            block_operands b = operands_in(c, t, warp, lane, own, i, rows);
            load_weight_scales(b, lifts);
            EACH(batch, BLOCK_MMA_BATCHES) {
                add_mma_batch(d, b, batch, totals);
                if (DEFERS_RELEASE && i == 0 && batch == 0 && previous >= 0)
                    release_stage(previous);
            }
        }
        if (!DEFERS_RELEASE) release_stage(c.stage);
        previous = c.stage;
        advance(c, p);
    }
    finish_totals(totals, rows);
    if (DEFERS_RELEASE && previous >= 0) release_stage(previous);
    if (WARPGROUPS_K > 1) skip_stages(p, c, left + own); /* a short last one has nothing for some */
}

INLINE void sum_tile(const product_arguments &p, tile t, int rows, warp_coord warp,
                     lane_places lane, const decoder &d, const tile_lifts &lifts, cursor &c,
                     total totals[STRIPS][STRIP_SUMS]) {
    if (CHAIN_TURNS == 1) return sum_chain(p, t, rows, 0, warp, lane, d, lifts, c, totals);
    EACH(strip, STRIPS)
        EACH(i, STRIP_SUMS) totals[strip][i] = EMPTY_SUM;
    KEEP_ROLLED
    for (int chain = 0; chain < CHAIN_TURNS; chain++) {
        total sums[STRIPS][STRIP_SUMS] = {};
        sum_chain(p, t, rows, chain, warp, lane, d, lifts, c, sums);
        EACH(strip, STRIPS)
            EACH(i, STRIP_SUMS) totals[strip][i] += sums[strip][i];
    }
}

/* The warpgroups that shared K add their totals into the first one's, in order. */
INLINE void join_warpgroups(warp_coord warp, bool first_tile, total totals[STRIPS][STRIP_SUMS]) {
    if (!first_tile) sync_consumers();
    EACH(f, ACC_FRAGMENTS) {
        if (warp.warpgroup_k > 0)
            shared_words(JOIN_AT + slot_offset((warp.warpgroup_k - 1) * ACC_FRAGMENTS + f)) =
                as_words(acc_fragment(totals, f));
    }
    sync_consumers();
    if (warp.warpgroup_k > 0) return;
    EACH(slot, (WARPGROUPS_K - 1) * ACC_FRAGMENTS) {
        add_words(acc_fragment(totals, slot % ACC_FRAGMENTS),
                  shared_words(JOIN_AT + slot_offset(slot)));
    }
}

/* Calls `work` with the rows to multiply, as a constant, so that each number gets its own code. */
template <int rows = ROW_STEP, typename function> INLINE void with_rows_of(tile t, function work) {
    if constexpr (rows < TILE_M) {
        if (__any_sync(ALL_LANES, t.m + rows < t.end_m))
            return with_rows_of<rows + ROW_STEP>(t, work);
    }
    work(min(rows, TILE_M));
}

INLINE void run_consumer(const product_arguments &p, warp_coord warp) {
    walk w = start_walk(p), after;
    tile first = tile_at(p, w);
    requested_lifts next = request_lifts(p, first, warp);
    float lift_of_table = table_lift(first.weight.table);
    int expert_of_table = first.expert;
    decoder d = make_decoder(first.weight.table, table_factor(lift_of_table));
    lane_places lane = places_of(warp);
    cursor c = {};
    for (; has_tile(p, w); w = after) {
        tile t = tile_at(p, w);
        if (TABLE_BY_EXPERT && t.expert != expert_of_table) {
            sync_consumers(); /* others may still read the last one */
            lift_of_table = table_lift(t.weight.table), expert_of_table = t.expert;
            d = make_decoder(t.weight.table, table_factor(lift_of_table));
        }
        requested_terms terms = request_terms(p, t, warp);
        tile_lifts lifts = receive_lifts(lift_of_table, next);
        with_rows_of(
            t, [&](int rows) __attribute__((always_inline)) {
                total totals[STRIPS][STRIP_SUMS] = {};
                if (sits_out(t, warp)) skip_stages(p, c, t.end_block - t.first_block);
                else sum_tile(p, t, rows, warp, lane, d, lifts, c, totals);
                after = step(p, w);
                /* A tile's first MMA needs its lifts, so they are requested a tile ahead. */
                if (LIFTS_SCALES && has_tile(p, after))
                    next = request_lifts(p, tile_at(p, after), warp);
                else next = {};
                if (WARPGROUPS_K > 1)
                    join_warpgroups(warp, w.index == blockIdx.x && !t.resumes, totals);
                if (warp.warpgroup_k > 0) return;
                if (RANGE_TURNS > 1 && !sits_out(t, warp)) end_turn(p, t, totals);
                if (!t.pauses)
                    write_tile(p, make_epilogue(p, t, rows, warp, terms, lifts), c, totals);
            });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    product(const __grid_constant__ product_arguments p, const __grid_constant__ input_maps x_maps,
            const __grid_constant__ output_maps y_maps) {
    int warp = warp_id();
    if (warp == CONSUMER_WARPS && elected())
        prefetch_operands(p, x_maps, SCHEDULE_IS_STATIC ? tile_at(p, start_walk(p)) : tile{});
    if (SCHEDULE_IS_STATIC && warp == 3 && elected()) prefetch_lifts(p, tile_at(p, start_walk(p)));
    if (warp == 0 && elected()) init_barriers(FULL_AT, LOADER_ARRIVALS + FEEDER_THREADS);
    if (warp == 1 && elected()) init_barriers(EMPTY_AT, CONSUMER_ARRIVALS);
    if (warp == 2 && elected()) init_writer(p);
    publish_barriers();
    make_schedule(p);
    __syncthreads();
    start_writer();
    if (!SCHEDULE_IS_STATIC && p.early_ends != ENDS_STALE && warp == CONSUMER_WARPS && elected()) {
        walk first = start_walk(p);
        if (has_tile(p, first))
            prefetch_operands(p, x_maps, tile_at(p, first)), prefetch_lifts(p, tile_at(p, first));
    }
    confirm_schedule(p);

    if (warp >= CONSUMER_WARPS) {
        lend_registers<HELPER_REGISTERS>();
        await_previous_kernel();
        start_next_kernel();
        if (is_loader(warp)) fill_ring(p, x_maps, y_maps, false);
        if (is_feeder(warp)) fill_ring(p, x_maps, y_maps, true);
        if (warp == CONSUMER_WARPS + 1 && elected()) serve_writer(p, y_maps);
        __syncwarp();
        stop_writer(false);
    } else {
        borrow_registers<CONSUMER_REGISTERS>();
        await_previous_kernel();
        start_next_kernel();
        warp_coord own = warp_coord_of(warp);
        run_consumer(p, own);
        stop_writer(own.warpgroup_k == 0 && (SCHEDULE_IS_STATIC || has_tile(p, start_walk(p))));
        write_untiled(p);
    }
}
