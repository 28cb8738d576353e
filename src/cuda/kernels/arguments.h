/* What the host hands each kernel. Both sides compile this file. */
#ifndef NMM_CUDA_KERNELS_ARGUMENTS_H
#define NMM_CUDA_KERNELS_ARGUMENTS_H

#include "cuda/kernels/tile_order.h"
#include "portable/activations.h"
#include "portable/gate.h"

/* Shared memory holds X and Y in swizzle tiles: a tile's rows, 128 bytes of each, with the 16-byte
 * pieces of row r permuted by XOR with r % 8, so that a column of pieces meets every bank. */
#define SWIZZLE_BYTES 128
#define SWIZZLE_ALIGNMENT (8 * SWIZZLE_BYTES)
#define MAX_STAGES 16
#define MAX_SPLIT_K 8                   /* that reduce_split_k and a cluster can join */
#define BARRIER_BYTES SWIZZLE_ALIGNMENT /* at the start of shared memory */
#define ACC_FRAGMENT_BYTES 16 /* four sums: a thread's share of 16 columns by 8 rows of Y */
#define WARPGROUP_THREADS 128
#define MAX_ROLES 8
#define SCALED_TABLES 1024          /* of 16 bytes, for decode_scaled_tables.cuh */
#define SCHEDULE_BYTES_PER_EXPERT 8 /* of shared memory, for schedule_experts.cuh */
#define MOST_UNSORTED_PICKS 256     /* for route_and_gather of moe.cu */
#define FED_COLS 4                  /* that a thread of feed_rows.cuh copies at once */

typedef struct __attribute__((aligned(64))) tensor_map {
    uint64_t opaque[16];
} tensor_map;

/* TMA takes several times as long over a row that lies outside X as over one that it loads. So a
 * dense product's last tile, if it lacks many, has a box of its own height and one swizzle tile. */
typedef struct input_maps {
    tensor_map of_tiles, of_short_tile;
} input_maps;

/* Floating-point values whose dtype is known only at run time. */
typedef struct side_array {
    const uint8_t *data;
    uint64_t row_step, col_step; /* in bytes */
    int dtype;
} side_array;

/* What the scheduler gives a tile of its weight. */
typedef struct weight_pointers {
    const uint8_t *blocks;
    const uint8_t *row_scales; /* if it has one a row */
    const uint8_t *max_scales; /* if it has them: see portable/layout.h */
    const float *table;
} weight_pointers;

/* What a stack's `ends` hold before the previous kernel has ended. */
#define ENDS_STALE 0
#define ENDS_LIKELY 1 /* the right values, unless that kernel writes them */
#define ENDS_FINAL 2

typedef struct product_arguments {
    tile_order order;
    weight_pointers weight;
    int row_blocks, col_blocks;
    int split_k, split_blocks; /* K is cut into ranges of this many blocks */
    int prefetch_blocks; /* of each row of blocks, to ask of L2 before the previous kernel ends */
    int stages;
    view x; /* bytes, as the MMA takes them; aligned, unless FEEDS_X */
    view y;
    uint32_t *partial_sums; /* for write_partial.cuh or turns.cuh */
    int m, n;
    int short_m;                   /* the first row of a tile that `of_short_tile` loads; else M */
    int owned_acc_fragments;       /* how many of a thread's each CTA of a cluster adds up */
    int y_has_map;                 /* Y is aligned well enough for TMA */
    int residual_has_map;          /* so is the residual, which has Y's dtype */
    int y_takes_pairs;             /* a 16-bit Y is aligned to 4 bytes, and its columns are even */
    side_array by_role[MAX_ROLES]; /* see ROLE_NAMES in contract.cuh */
    gate_terms gate;
    /* For a stack, whose first expert is `weight`. */
    routing routing;
    divisor tiles_across; /* N */
    int schedule_at;      /* in shared memory */
    int early_ends;       /* one of ENDS_* */
    int zeroes_rest;      /* the rows of Y that no expert has */
} product_arguments;

/* Then X's map is [swizzle tiles, rows, bytes], and one copy fills a stage. Otherwise it is
 * [1, rows, bytes], which takes a copy for each swizzle tile, but ends each row where it ends. */
PORTABLE bool in_whole_swizzle_tiles(const view *x) { return (int)x->cols % SWIZZLE_BYTES == 0; }

/* How the activation pass lays out the codes that it writes. */
#define CODES_PLAIN 0
#define CODES_FOR_INT4_MMA 1 /* as weights in ORDER_BYTES: byte j of 16 holds columns j, j + 16 */
#define CODES_FOR_F16_MMA 2  /* e4m3 widened to fp16, in the order that such weights decode to */
#define CODES_FOR_FOLDING 3  /* of each 16 columns, the pairs of the two octets come by turns */
#define CODES_AS_F16 4       /* e4m3 widened to fp16, in the order of the columns */
#define CODES_FOR_HALVES 5   /* each 32 columns, in the order of their nibbles in ORDER_HALVES */

#define MAX_ROW_THREADS 1024
#define WARP_COLS 256 /* an octet for each lane */
#define HELD_OCTETS 4 /* that a thread keeps in registers */

typedef struct rows_arguments {
    rows_job job;   /* `from` may be codes too; `to` may be wider, and is then padded with zeros */
    float *rotated; /* a row for each CTA, where a rotation does not fit in shared memory */
    int starts_product; /* at once, and not only as it ends */
} rows_arguments;

#endif
