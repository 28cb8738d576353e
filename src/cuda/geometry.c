#include "cuda/geometry.h"

#include "core/gate.h"
#include "cuda/invariance.h"

#define FEWEST_HELPER_REGISTERS 32
#define MOST_UNLENT_REGISTERS 144
#define SPARE_REGISTERS 8    /* where they can be had: the estimate is rough */
#define WORKING_REGISTERS 24 /* addresses and counters */
#define DECODER_REGISTERS 4
#define FOLDING_REGISTERS 8    /* for weights that are still fp16 */
#define UNSWAPPED_REGISTERS 80 /* two blocks' partial sums, and X */
#define TURN_REGISTERS 4
#define ROUTING_REGISTERS 6 /* a tile's expert and rows, which no index gives cheaply */
#define FEWEST_STAGES 2
#define THREADS_PER_SM 1536 /* what every card has */

int mma_dtype_of(const target *t, const problem *p) {
    int codes = p->layout.x_codes;
    if (!codes) return p->x_dtype == NMM_F16 ? DTYPE_F16 : DTYPE_BF16;
    if (codes == DTYPE_E4M3) return multiplies_fp8(t) ? DTYPE_E4M3 : DTYPE_F16;
    /* Hopper and later only emulate the 4-bit MMA. int8 codes may lie outside its range. */
    return codes == DTYPE_I4 && t->arch < 90 && p->x_dtype != NMM_I8 ? DTYPE_I4 : DTYPE_I8;
}

/* Integers of 4 bits are faster by way of fp16. */
bool has_scaled_tables(const layout *l) {
    return l->by_quantize_x && l->x_codes == DTYPE_I8 &&
           (l->values == VALUES_TABLE || l->bits < 4) && !l->has_zeros &&
           l->block_groups <= BLOCK_CHUNKS;
}

static decoder_part decoder_for(const layout *l, int mma_dtype, bool register_table) {
    if (has_scaled_tables(l)) return DECODE_SCALED_TABLES;
    if (l->by_quantize_x) mma_dtype = DTYPE_F16; /* on its way to 8 bits */
    if (!dtype_is_float(mma_dtype)) return DECODE_DIRECT;
    if (l->values == VALUES_UNIFORM)
        return mma_dtype == DTYPE_F16 ? DECODE_UNIFORM : DECODE_SUBNORMAL;
    if (l->values == VALUES_E4M3) return DECODE_E4M3;
    return register_table ? DECODE_TABLE_REGISTERS : DECODE_TABLE_SHARED;
}

static bool wants_scaled_sums(const problem *p, const geometry *g) {
    const layout *l = &p->layout;
    if (l->x_codes)
        return (l->group && !l->by_quantize_x) ||
               (g->mma_dtype == DTYPE_E4M3 && !operation_has(p->operation, NMM_FAST_ACCUMULATION));
    if (has_fixed_order(p) || l->has_offsets) return false;
    /* A thread has m / 2 sums for a group, and group / 4 registers of weights. */
    return g->tiling.path != PATH_WGMMA && g->tiling.m <= 32 && 2 * g->tiling.m < l->group;
}

static writer_part writer_for(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    if (g->split_k > 1) return s->path == PATH_AMPERE ? WRITE_PARTIAL : WRITE_CLUSTER;
    bool by_tma =
        s->path == PATH_WGMMA && s->m >= 64 && s->warpgroups_k == 1 && p->y_dtype != NMM_F32;
    return by_tma ? WRITE_TMA : WRITE_DIRECT;
}

static bool feeds_scales(const layout *l) { return l->x_group != 0; }

/* An expert's last tile has any number of rows. Code for several numbers takes all the registers
 * that two warpgroups can have, or the assembler serializes the MMAs. */
static bool shortens_tiles(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    return p->layout.experts && s->path == PATH_WGMMA && s->m >= 64 && s->ctas == 1 &&
           s->warpgroups_n == 2 && s->warpgroups_k == 1 && !scales_sums(g) && g->split_k == 1;
}

/* Each warpgroup then takes 64 rows. Nothing promises that wgmma rounds alike both ways round. */
static bool unswaps(const problem *p, const geometry *g) {
    return feeds_scales(&p->layout) && g->writer == WRITE_TMA && g->tiling.m == 128 &&
           g->tiling.warpgroups_n == 2 && !has_fixed_order(p);
}

static int registers_needed(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    const layout *l = &p->layout;
    if (g->summer == SUM_UNSWAPPED)
        return s->strips * s->m / 2 + UNSWAPPED_REGISTERS + WORKING_REGISTERS;
    int at_once = scales_sums(g) && s->strips * s->m > 64 ? 1 : s->strips;
    int sums =
        (s->strips * (g->chain_turns > 1 ? 2 : 1) + (scales_sums(g) ? at_once : 0)) * s->m / 2;
    int block_fragments = 2 * dtype_bits(g->mma_dtype);
    int fragments = at_once * (s->path == PATH_WGMMA ? block_fragments : block_fragments / 2);
    /* For a large tile, the assembler loads and decodes far ahead of mma.sync. Weights that it
     * has yet to fold are twice as wide. */
    if (s->path != PATH_WGMMA && s->strips * s->m >= 128) fragments *= l->by_quantize_x ? 6 : 3;
    int decoding = g->a_from_smem ? 0 : fragments + DECODER_REGISTERS;
    int side_values =
        s->strips * (l->has_row_scales ? 4 : 2) + (l->x_codes ? (int)ceil_div(s->m, 32) : 0);
    if (scales_sums(g) && !l->by_quantize_x)
        side_values += at_once > 1 ? 4 * (l->block_groups / 2) : 0;
    else side_values += s->strips * l->block_groups * (1 + l->has_offsets);
    if (l->is_sparse && g->a_from_smem) decoding += 2 * s->strips; /* the places */
    if (l->by_quantize_x) decoding += FOLDING_REGISTERS;
    int table = g->decoder == DECODE_TABLE_REGISTERS ? 8 : 0;
    int block_scales = feeds_scales(l) ? s->m / 4 : 0; /* of X, one for each row */
    int turns = g->range_turns > 1 && !g->a_from_smem ? TURN_REGISTERS : 0;
    if (turns && s->warpgroups_k > 1)
        turns += s->m / 4; /* loads of the join and of the turn overlap */
    int routing = l->experts ? ROUTING_REGISTERS : 0;
    return sums + decoding + side_values + table + block_scales + turns + routing +
           WORKING_REGISTERS;
}

/* Each quarter of an SM has 512 registers for a lane, and hands them out in eights. */
static int registers_for(int threads, int ctas) {
    return (int)smaller(255, 512 / ceil_div((int64_t)ctas * threads / 32, 4) / 8 * 8);
}

static bool has_room_for_threads(const geometry *g) {
    return g->threads * g->tiling.ctas <= THREADS_PER_SM;
}

static bool fit_threads(const problem *p, geometry *g) {
    const tiling *s = &g->tiling;
    int consumers = s->warpgroups_n * s->warpgroups_k * WARPGROUP_THREADS,
        needed = registers_needed(p, g);
    bool feeds = feeds_scales(&p->layout), loads_much = !feeds && (s->m > 32 || s->ctas == 1);
    int helpers = s->path == PATH_AMPERE ? (loads_much ? WARPGROUP_THREADS : 64)
                                         : (writes_by_tma(g) ? 64 : 32);
    g->threads = consumers + helpers + (feeds ? 32 : 0);
    if (!has_room_for_threads(g)) return false;
    int warpgroups = s->warpgroups_n * s->warpgroups_k, own = registers_for(g->threads, s->ctas);
    bool may_lend = s->path == PATH_WGMMA && warpgroups > 1 && s->ctas == 1;
    bool does_more =
        operation_has(p->operation, NMM_WITH_RESIDUAL | GATE_FLAGS); /* in its epilogue */
    int spare = (does_more ? 2 : 1) * SPARE_REGISTERS;
    bool has_enough =
        needed <= smaller(own - spare, MOST_UNLENT_REGISTERS) && !shortens_tiles(p, g);
    if (!may_lend || has_enough) return needed <= own;
    /* The helpers become a whole warpgroup, which hands the consumers what it can spare. */
    g->threads = consumers + WARPGROUP_THREADS;
    int pool = (warpgroups + 1) * registers_for(g->threads, 1);
    g->consumer_registers = (pool - FEWEST_HELPER_REGISTERS) / warpgroups / 8 * 8;
    g->helper_registers = pool - warpgroups * g->consumer_registers;
    return needed <= g->consumer_registers;
}

static int table_bytes(const layout *l, decoder_part decoder) {
    if (decoder == DECODE_SCALED_TABLES) return SCALED_TABLES * 16;
    return decoder == DECODE_TABLE_SHARED ? (((1 << l->bits) - 1) * 0x11 + 1) * SWIZZLE_BYTES : 0;
}

static bool fit_shared_memory(const target *t, const layout *l, int k_blocks_per_warpgroup,
                              geometry *g) {
    const tiling *s = &g->tiling;
    g->k_blocks_per_warpgroup = k_blocks_per_warpgroup;
    g->stage_blocks = s->warpgroups_k * k_blocks_per_warpgroup;
    g->stage_swizzle_tiles = g->stage_blocks * dtype_bits(g->mma_dtype) / 8;
    int acc_fragments = s->strips * s->m / 8;
    g->slot_bytes = s->warpgroups_n * WARPGROUP_THREADS * ACC_FRAGMENT_BYTES;
    g->owned_acc_fragments =
        (int)round_up(ceil_div(acc_fragments, g->split_k), 1 + g->pairs_strips);
    g->join_at = BARRIER_BYTES + (int)round_up(table_bytes(l, g->decoder), SWIZZLE_ALIGNMENT);
    g->ring_at = g->join_at + (s->warpgroups_k - 1) * acc_fragments * g->slot_bytes;
    int x_bytes = s->m * (g->stage_swizzle_tiles * SWIZZLE_BYTES +
                          (feeds_scales(l) ? 4 * g->stage_blocks : 0));
    g->stage_bytes = (int)round_up(x_bytes + g->tile_blocks * g->stage_blocks * l->block_bytes,
                                   SWIZZLE_ALIGNMENT);
    g->inbox_bytes =
        g->writer == WRITE_CLUSTER ? (g->split_k - 1) * g->owned_acc_fragments * g->slot_bytes : 0;
    g->schedule_bytes = l->experts * SCHEDULE_BYTES_PER_EXPERT;
    int room = t->shared_per_sm / s->ctas - SHARED_RESERVE - g->ring_at - g->inbox_bytes -
               g->schedule_bytes;
    g->stages = (int)smaller(room / g->stage_bytes, MAX_STAGES);
    return g->stages >= FEWEST_STAGES + (s->path == PATH_WGMMA);
}

static bool defers_release(const problem *p, const geometry *g) {
    /* It spares each block a fence behind its scales. */
    if (scales_sums(g)) return g->scales_groups_in_sums && g->summer != SUM_UNSWAPPED;
    if (g->a_from_smem || g->tiling.strips * g->tiling.m <= 128) return true;
    /* Two warpgroups with large tiles cover each other's waits, and so free their stages sooner.
     * They cannot if decoding takes most of that time. */
    bool decodes_long = p->layout.by_quantize_x || g->decoder == DECODE_TABLE_REGISTERS;
    return decodes_long && !shortens_tiles(p, g);
}

/* Where other instructions already delay the MMAs, those of the loop itself count too. Only these
 * tiles have the registers for it. */
static bool gains_by_unrolling(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    if (s->path != PATH_WGMMA || s->warpgroups_n != 2 || p->layout.is_sparse) return false;
    if (p->layout.by_quantize_x) return s->m == 256 && !shortens_tiles(p, g);
    return scales_sums(g) && s->m == 128;
}

/* A wide, short tile takes many small copies for little work, which two blocks a stage halve. */
static bool gains_by_long_stages(const layout *l, const geometry *g) {
    return g->writer == WRITE_TMA && g->tiling.m == 64 && g->tile_blocks > 2 && l->bits <= 4 &&
           !scales_sums(g) && g->chain_turns == 1;
}

/* Whether the tile's one strip may straddle a block of gates and that of their partners. */
static bool can_straddle(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    return writer_for(p, g) == WRITE_TMA && s->warpgroups_n == 2 && s->m >= 128 && s->m % 32 == 0 &&
           p->layout.bits < 8 && !p->layout.is_sparse;
}

/* A gate needs both its columns in one thread, so the halves of W must be whole blocks. */
static bool gates_apart(const problem *p, const geometry *g) {
    const tiling *s = &g->tiling;
    bool pairs = s->strips == 2 ? s->path != PATH_AMPERE || g->split_k == 1 : can_straddle(p, g);
    return operation_has(p->operation, NMM_GATED) && (!pairs || p->y_cols % BLOCK_ROWS);
}

problem problem_of_kernel(const problem *whole, const geometry *g) {
    return g->gates_apart ? before_gate(whole) : *whole;
}

bool fit_geometry(const target *t, const problem *whole, tiling shape, int split_k,
                  bool register_table, geometry *g) {
    *g = (geometry){.tiling = shape, .split_k = split_k, .mma_dtype = mma_dtype_of(t, whole)};
    g->gates_apart = gates_apart(whole, g);
    const problem own = problem_of_kernel(whole, g), *p = &own;
    bool is_gated = operation_has(p->operation, NMM_GATED),
         straddles = is_gated && shape.strips == 1;
    g->pairs_strips = is_gated && !straddles;
    sum_order order =
        has_fixed_order(p) ? fixed_order(t, &p->layout) : (sum_order){split_k, shape.warpgroups_k};
    g->range_turns = order.ranges / split_k;
    g->chain_turns = order.chains / shape.warpgroups_k;
    g->decoder = decoder_for(&p->layout, g->mma_dtype, register_table);
    g->writer = writer_for(p, g);
    g->summer = wants_scaled_sums(p, g) ? SUM_SCALED : SUM_DIRECT;
    /* With floating-point X that is a choice, and it takes more registers. */
    if (!p->layout.x_codes && !fit_threads(p, g)) g->summer = SUM_DIRECT;
    g->scales_groups_in_sums = scales_sums(g) && p->layout.group && !p->layout.by_quantize_x;
    if (unswaps(p, g)) g->summer = SUM_UNSWAPPED, g->writer = WRITE_UNSWAPPED;
    g->a_from_smem = shape.path == PATH_WGMMA && g->decoder == DECODE_DIRECT &&
                     p->layout.bits == 8 && g->summer != SUM_UNSWAPPED;
    /* A lone warpgroup cannot scale its sums behind another's MMAs, so two stay together. */
    g->variable_tile_n =
        shape.warpgroups_n > (g->scales_groups_in_sums ? 2 : 1) && split_k == 1 && !straddles;
    g->row_step = shortens_tiles(p, g) ? (int)round_up(larger(shape.m / 4, 32), 16) : shape.m;
    g->tile_blocks = shape.warpgroups_n * shape.strips;
    g->defers_release = shape.path == PATH_WGMMA && defers_release(p, g);
    g->unrolled_stages = gains_by_unrolling(p, g) ? 2 : 1;
    if (!fit_threads(p, g)) return false;
    /* A warpgroup takes whole swizzle tiles. */
    if (g->mma_dtype == DTYPE_I4) return fit_shared_memory(t, &p->layout, 2, g);
    return (gains_by_long_stages(&p->layout, g) && fit_shared_memory(t, &p->layout, 2, g)) ||
           fit_shared_memory(t, &p->layout, 1, g);
}

bool fit_row_feeder(const problem *p, geometry *g) {
    if (g->tiling.path == PATH_AMPERE || g->consumer_registers || feeds_scales(&p->layout))
        return false;
    g->feeds_x = true;
    g->threads += WARPGROUP_THREADS;
    return has_room_for_threads(g) &&
           registers_needed(p, g) + SPARE_REGISTERS <= registers_for(g->threads, g->tiling.ctas);
}
