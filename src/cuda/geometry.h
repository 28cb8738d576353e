/* From a problem and a tiling to one kernel: its parts, its threads and its shared memory. */
#ifndef NMM_CUDA_GEOMETRY_H
#define NMM_CUDA_GEOMETRY_H

#include "core/backend.h"
#include "cuda/kernels/arguments.h"
#include "cuda/target.h"

typedef enum kernel_path {
    PATH_WGMMA, /* TMA and wgmma */
    PATH_MMA,   /* TMA and mma.sync */
    PATH_AMPERE /* cp.async and mma.sync */
} kernel_path;

/* kernels/contract.cuh explains the terms. */
typedef struct tiling {
    kernel_path path;
    int m, strips, warpgroups_n, warpgroups_k;
    int ctas;        /* that share an SM */
    int max_split_k; /* that it is offered with */
} tiling;

typedef enum decoder_part {
    DECODE_DIRECT,
    DECODE_UNIFORM,
    DECODE_SUBNORMAL,
    DECODE_E4M3,
    DECODE_TABLE_SHARED,
    DECODE_TABLE_REGISTERS,
    DECODE_SCALED_TABLES
} decoder_part;

typedef enum summer_part { SUM_DIRECT, SUM_SCALED, SUM_UNSWAPPED } summer_part;

typedef enum writer_part {
    WRITE_DIRECT,
    WRITE_TMA,
    WRITE_UNSWAPPED,
    WRITE_CLUSTER,
    WRITE_PARTIAL
} writer_part;

typedef struct geometry {
    tiling tiling;
    int split_k;
    int range_turns, chain_turns; /* see invariance.h; 1 where there are none */
    int mma_dtype;
    decoder_part decoder;
    summer_part summer;
    writer_part writer;
    bool scales_groups_in_sums; /* the summer applies the scales of W's groups */
    bool a_from_smem, defers_release;
    bool variable_tile_n; /* a tile may leave out its last warpgroups */
    bool pairs_strips;    /* a gate's and its partner's, which the epilogue multiplies */
    bool gates_apart;     /* a second kernel does that, on sums in the workspace */
    int row_step, k_blocks_per_warpgroup, unrolled_stages, threads;
    int consumer_registers,
        helper_registers; /* once the helpers have lent theirs; 0 if they don't */
    int tile_blocks, stage_blocks, stage_swizzle_tiles, owned_acc_fragments;
    int join_at, slot_bytes, ring_at, stage_bytes, inbox_bytes, schedule_bytes,
        stages;   /* of shared memory */
    bool feeds_x; /* see fit_row_feeder() */
} geometry;

static inline bool scales_sums(const geometry *g) { return g->summer != SUM_DIRECT; }

static inline bool writes_by_tma(const geometry *g) {
    return g->writer == WRITE_TMA || g->writer == WRITE_UNSWAPPED;
}

/* The type that X has when it is multiplied. */
int mma_dtype_of(const target *t, const problem *p);

/* Whether kernels/decode_scaled_tables.cuh serves it. All its configs then use that. */
bool has_scaled_tables(const layout *l);

/* False if the kernel would not fit the target's registers or shared memory. */
bool fit_geometry(const target *t, const problem *whole, tiling shape, int split_k,
                  bool register_table, geometry *g);
/* As much of it as the main kernel does. */
problem problem_of_kernel(const problem *whole, const geometry *g);

/* Adds a warpgroup that brings unaligned rows of X in TMA's place. False if there is no room. */
bool fit_row_feeder(const problem *p, geometry *g);

#endif
