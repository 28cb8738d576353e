/* Every constant that the host defines, what it means, and what a kernel may assume of it.
 * cuda/recipes.c writes them, and `nibblemm recipe` prints a product's. docs/architecture.md has a
 * glossary, and a drawing of a tile, a stage and a block. */
#pragma once
#include "portable/layout.h"

#define REQUIRE(condition) static_assert(condition, #condition)
#define IS_FLAG(name) ((name) == 0 || (name) == 1)
#define IS_FLOAT(dtype) ((dtype) == DTYPE_F32 || (dtype) == DTYPE_F16 || (dtype) == DTYPE_BF16)

/* ARCH  the compute capability whose instructions may be used, such as 90 */
REQUIRE(ARCH >= 80);

#if defined(LOADER) /* ======== product.cu ======== */
#include "cuda/kernels/tile.cuh"

/* The parts. Each names a file, which has the same functions as its alternatives.
 *   SCHEDULER   schedule_*  hands out the tiles
 *   LOADER      load_*      fills the ring of stages from global memory
 *   FEEDER      feed_*      adds to them what the loader cannot; most kernels leave it idle
 *   DECODER     decode_*    turns codes into the MMA's operands
 *   MULTIPLIER  multiply_*  runs the MMAs
 *   SUMMER      sum_*       adds their results along K
 *   WRITER      write_*     gets the totals through epilogue.cuh to Y */

/* W's format, from portable/layout.h.
 *   BITS             of a code
 *   VALUES           what a code stands for: one of VALUES_*
 *   ORDER            of the codes in a cell: one of ORDER_*
 *   IS_SPARSE        a block holds two of each four codes, and their places
 *   HAS_ZEROS        each scale has a stored zero point
 *   HAS_OFFSETS      each has a real-valued offset, in that place
 *   SUPER_SCALES     factors in a row of a block: of its int8 scales, and then of its offsets
 *   W_SCALE_DTYPE    of its scales; under e4m3 ones, each row also has one in fp32
 *   W_SCALE_ROWS     rows of W that share a scale
 *   BLOCK_GROUPS     scales along a row of a block; 0 if a whole row of W has one
 *   SCALES_IN_BLOCK  the offset of a block's scales
 *   ZEROS_IN_BLOCK   that of its zero points
 *   SUPERS_IN_BLOCK  that of its super-scales
 *   BLOCK_BYTES      its size
 *   TABLE_BY_EXPERT  it is a stack, whose experts may differ in their tables */
REQUIRE((BITS >= 2 && BITS <= 6) || BITS == 8);
REQUIRE(ORDER >= ORDER_BYTES && ORDER <= ORDER_PAIRS);
REQUIRE(VALUES >= VALUES_UNIFORM && VALUES <= VALUES_PAIRS);
REQUIRE(IS_FLAG(HAS_ZEROS + HAS_OFFSETS) &&
        (!(HAS_ZEROS + HAS_OFFSETS) || VALUES == VALUES_UNIFORM));
REQUIRE(SUPER_SCALES == (W_SCALE_DTYPE == DTYPE_I8 ? 1 + HAS_OFFSETS : 0));
REQUIRE(IS_FLOAT(W_SCALE_DTYPE) || BLOCK_GROUPS % 4 == 0);
REQUIRE(W_SCALE_ROWS == 1 || W_SCALE_ROWS == SCALE_BLOCK);
REQUIRE(BLOCK_GROUPS == 0 || 2 * BLOCK_CHUNKS % (BLOCK_GROUPS ? BLOCK_GROUPS : 1) == 0);
REQUIRE(IS_FLAG(IS_SPARSE) && (!IS_SPARSE || (BITS % 4 == 0 && VALUES < VALUES_TABLE)));
REQUIRE(SCALES_IN_BLOCK == ((BITS >> IS_SPARSE) + IS_SPARSE) * CELL_STRIDE &&
        SCALES_IN_BLOCK <= ZEROS_IN_BLOCK);
REQUIRE(ZEROS_IN_BLOCK <= SUPERS_IN_BLOCK);
REQUIRE(SUPERS_IN_BLOCK <= BLOCK_BYTES && BLOCK_BYTES % 16 == 0); /* as a bulk copy needs */
REQUIRE(IS_FLAG(TABLE_BY_EXPERT) && (!TABLE_BY_EXPERT || VALUES >= VALUES_TABLE));

/* The arithmetic.
 *   MMA_DTYPE            of both operands of the MMA
 *   Y_DTYPE              of the output
 *   GATE                 the activation and the gate, as flags of portable/gate.h; 0 for neither
 *   W_SCALE_IN_EPILOGUE  W has a scale a row, which multiplies the total
 *   W_SCALE_IN_OPERAND   a group's scale multiplies its decoded values, before the MMA
 *   W_SCALE_IN_SUM       a group's scale multiplies the MMA's sum over that group
 *   FOLDS                W's values are scaled, and then rounded to the MMA's 8 bits
 *   X_SCALE_IN_EPILOGUE  X is codes with a scale a row, which multiplies the total
 *   X_SCALE_IN_SUM       X is codes with a scale for each block of K, which a feeder brings */
REQUIRE((MMA_IS_16_BIT || MMA_IS_INTEGER || MMA_DTYPE == DTYPE_E4M3) && IS_FLOAT(Y_DTYPE));
REQUIRE(W_SCALE_IN_OPERAND + W_SCALE_IN_SUM == (BLOCK_GROUPS > 0));
REQUIRE(W_SCALE_IN_EPILOGUE == (BLOCK_GROUPS == 0 || SCALES_ARE_E4M3));
REQUIRE((BLOCK_GROUPS <= BLOCK_CHUNKS && !HAS_OFFSETS) || W_SCALE_IN_OPERAND);
REQUIRE(X_SCALE_IN_EPILOGUE + X_SCALE_IN_SUM <= 1 && (QUANTIZES_X || MMA_IS_16_BIT));
REQUIRE(!W_SCALE_IN_OPERAND || !QUANTIZES_X || FOLDS);
REQUIRE(MMA_DTYPE != DTYPE_E4M3 || ARCH >= 89);
REQUIRE(!FOLDS || (X_SCALE_IN_EPILOGUE && !W_SCALE_IN_SUM && HALF_STEPS == 2 && BITS < 8));
/* sum_scaled.cuh multiplies X's scales by one of W's, for all of a warp's adjacent strips. */
REQUIRE(!X_SCALE_IN_SUM || (W_SCALE_IN_SUM && STRIPS * BLOCK_ROWS <= W_SCALE_ROWS));
REQUIRE(!IS_SPARSE || (!FOLDS && MMA_DTYPE != DTYPE_I4));
REQUIRE(!IS_GATED || STRIPS <= 2);
REQUIRE(!STRADDLES || (WARPGROUPS_N == 2 && !VARIABLE_TILE_N && !IS_SPARSE && !A_FROM_SMEM));

/* The operands beside X, W and Y, from core/operands.h.
 *   ROLE_NAMES     their names in order, such as ROLE_BIAS, which tile.cuh makes an enum of
 *   FEATURE_ROLES  a bit for each that the operation has; a kernel has no code for the others */
REQUIRE(ROLE_COUNT <= MAX_ROLES && FEATURE_ROLES >> ROLE_COUNT == 0);

/* The tile.
 *   TILE_M                  its rows of X and of Y
 *   ROW_STEP                a tile that has fewer rows multiplies only the next multiple of this
 *   WARPGROUPS_N            consumer warpgroups side by side along N
 *   STRIPS                  blocks along N for each, so strips that each of its warps holds
 *   WARPGROUPS_K            consumer warpgroups that share each strip's K
 *   K_BLOCKS_PER_WARPGROUP  that each takes from a stage
 *   SPLITS_K                several CTAs share a tile's K; how many is an argument
 *   RANGE_TURNS                 ranges of K that the CTA takes in turns, and adds as split-K would
 *   CHAIN_TURNS             chains that a warpgroup takes in turns, and adds as WARPGROUPS_K would
 *   VARIABLE_TILE_N         a tile may leave out its last warpgroups */
REQUIRE(TILE_M % 8 == 0 && TILE_M >= 8 && TILE_M <= 256);
REQUIRE(ROW_STEP == TILE_M || (ROW_STEP % 16 == 0 && USES_WGMMA && !W_SCALE_IN_SUM));
REQUIRE(WARPGROUPS_N >= 1 && STRIPS >= 1 && WARPGROUPS_K >= 1);
REQUIRE(K_BLOCKS_PER_WARPGROUP *BLOCK_STEPS % SWIZZLE_STEPS == 0); /* whole swizzle tiles */
REQUIRE(IS_FLAG(SPLITS_K) && IS_FLAG(VARIABLE_TILE_N) && !(SPLITS_K && VARIABLE_TILE_N));
REQUIRE((RANGE_TURNS == 1 || !SPLITS_K) && (CHAIN_TURNS == 1 || STAGE_BLOCKS == 1));

/* The CTA.
 *   THREADS             consumers first, then the warps of the loader, the writer and the feeder
 *   CTAS_PER_SM         that must fit, which bounds the registers
 *   FEEDS_X             a warpgroup brings X, whose rows TMA cannot reach
 *   CONSUMER_REGISTERS  a consumer thread's, once the others have lent theirs; 0 if they do not
 *   HELPER_REGISTERS    what those keep */
REQUIRE(THREADS % 32 == 0 && THREADS >= CONSUMER_THREADS + 32 + FEEDER_THREADS && THREADS <= 1024);
REQUIRE(CTAS_PER_SM >= 1 && IS_FLAG(FEEDS_X) && !(FEEDS_X && X_SCALE_IN_SUM));
REQUIRE(!CONSUMER_REGISTERS || (USES_WGMMA && THREADS == CONSUMER_THREADS + WARPGROUP_THREADS));
REQUIRE(CONSUMER_REGISTERS *CONSUMER_THREADS + HELPER_REGISTERS * WARPGROUP_THREADS <= 65536);

/* The MMA.
 *   USES_WGMMA       else mma.sync
 *   A_FROM_SMEM      wgmma reads W's codes from the stage, and nothing decodes them
 *   UNSWAPPED        X is its A, from registers, and W its B: see sum_unswapped.cuh
 *   DEFERS_RELEASE   a stage is released only once the next one's first MMA batch is under way
 *   UNROLLED_STAGES  that one turn of the main loop takes
 * With wgmma, the operands of its asm statement, whose number depends on the rows:
 *   EACH_WGMMA_SHAPE  applies a macro to each number of rows; the numbers of its accumulators, A
 *                     and B, with any places and selector; that of the flag that keeps the
 * accumulators' values; and SUM() of each */
REQUIRE(!USES_WGMMA || (ARCH == 90 && MMA_DTYPE != DTYPE_I4));
REQUIRE(!A_FROM_SMEM || (USES_WGMMA && BITS == 8 && !MMA_IS_16_BIT));
REQUIRE((!DEFERS_RELEASE || USES_WGMMA) && UNROLLED_STAGES >= 1);
REQUIRE(!UNSWAPPED || (USES_WGMMA && X_SCALE_IN_SUM && !A_FROM_SMEM && !DEFERS_RELEASE &&
                       TILE_M == 64 * WARPGROUPS_N && STAGE_BLOCKS == 1 && !VARIABLE_TILE_N));

/* Shared memory, as cuda/geometry.c lays it out: barriers, table, join, ring, a cluster's inbox,
 * a stack's schedule.
 *   TABLE_AT     where a decoder keeps its table; one that does asserts that it fits
 *   JOIN_AT      where warpgroups that share K hand over their totals
 *   SLOT_BYTES   one accumulator fragment of each thread: the unit of the join and of the inbox
 *   RING_AT      the first stage; how many there are is an argument
 *   STAGE_BYTES  from one stage to the next */
REQUIRE(TABLE_AT >= BARRIERS_END && TABLE_AT % 16 == 0 && JOIN_AT >= TABLE_AT);
REQUIRE(SLOT_BYTES == OUTPUT_THREADS * ACC_FRAGMENT_BYTES);
REQUIRE(RING_AT == JOIN_AT + (WARPGROUPS_K - 1) * ACC_FRAGMENTS * SLOT_BYTES);
REQUIRE(STAGE_BYTES >= STAGE_END && STAGE_BYTES - STAGE_END < SWIZZLE_ALIGNMENT);
REQUIRE(RING_AT % SWIZZLE_ALIGNMENT == 0 && STAGE_BYTES % SWIZZLE_ALIGNMENT == 0);

#elif defined(FROM_DTYPE) /* ======== rows.cu ======== */
#include "cuda/kernels/arguments.h"

/*   FROM_DTYPE    of the rows that it reads
 *   TO_DTYPE      of those that it writes
 *   X_CODES       the dtype that it quantizes to; 0 if it does not
 *   BLOCK_SCALES  with a scale for each X_SCALE_COLS columns, and not one a row
 *   CODE_FORM     the order in which it writes codes: one of CODES_*
 *   HADAMARD      the size of the rotation; 0 for none
 *   GATHERS       it permutes the columns first
 *   SCATTERS      it permutes them last
 *   SCALES_FIRST  it multiplies each column by a factor, before the rotation
 *   SCALES_LAST   it does so after the rotation
 *   BY_EXPERT     a row takes those arrays and its stored scale from its expert of a stack */
REQUIRE(IS_FLAG(BY_EXPERT) && IS_FLAG(SCALES_FIRST) && IS_FLAG(SCALES_LAST));
REQUIRE(!(SCALES_FIRST || SCALES_LAST) || (IS_FLOAT(FROM_DTYPE) && !GATHERS && !SCATTERS));
REQUIRE(IS_FLOAT(FROM_DTYPE) || !(X_CODES || HADAMARD || GATHERS || SCATTERS));
REQUIRE(!SCATTERS || (IS_FLOAT(TO_DTYPE) && !X_CODES));
REQUIRE(IS_FLAG(BLOCK_SCALES) && (!BLOCK_SCALES || X_CODES));
REQUIRE(CODE_FORM >= CODES_PLAIN && CODE_FORM <= CODES_FOR_HALVES);
REQUIRE((HADAMARD & (HADAMARD - 1)) == 0);

#elif defined(MOE_DTYPE) /* ======== moe.cu ======== */

/*   MOE_DTYPE  of X, and of all that passes between the steps
 *   WEIGHTS_DTYPE  of the picks' weights */
REQUIRE(IS_FLOAT(MOE_DTYPE) && IS_FLOAT(WEIGHTS_DTYPE));

#elif defined(GATE) /* ======== gate.cu ======== */

/*   GATE  as above */
REQUIRE(GATE != 0);

#else /* ======== weights.cu ======== */
#include "portable/weight_job.h"

/*   TASK         a weight_task
 *   DENSE_DTYPE  of the job's dense matrix
 *   BITS, VALUES, ORDER, IS_E2M1 and IS_SPARSE are the layout's; a search for faults has none, and
 * gets zeros THREADS      of a CTA */
REQUIRE(TASK >= 0 && TASK < WEIGHT_TASKS && DENSE_DTYPE <= DTYPE_I32);
REQUIRE(BITS <= 8 && VALUES <= VALUES_PAIRS && ORDER <= ORDER_PAIRS && THREADS % 32 == 0);
#endif
