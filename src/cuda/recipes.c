#include "cuda/recipes.h"

#include "base/error.h"
#include "base/text.h"

typedef struct constant {
    const char *name;
    int value;
} constant;

static text start_recipe(const target *t, const constant *constants, int count, char *recipe) {
    text r = text_in(recipe, RECIPE_BYTES);
    append(&r, "#define ARCH %d\n", t->arch);
    for (int i = 0; i < count; i++)
        append(&r, "#define %s %d\n", constants[i].name, constants[i].value);
    return r;
}

/* An asm statement spells out each of its registers, and wgmma has up to 128 for its sums. */
static void add_wgmma_shape(text *r, int rows, bool a_from_smem, bool is_sparse) {
    int sums = rows / 2, x = sums + (a_from_smem ? 1 : 4);
    append(r, " apply(%d, \"{", rows);
    for (int i = 0; i < sums; i++) append(r, "%s%%%d", i ? "," : "", i);
    if (a_from_smem) append(r, "}, %%%d", sums);
    else append(r, "}, {%%%d,%%%d,%%%d,%%%d}", sums, sums + 1, sums + 2, sums + 3);
    append(r, ", %%%d", x);
    if (is_sparse) append(r, ", %%%d, %%%d", x + 2, x + 3);
    append(r, "\", \"%%%d\"", x + 1);
    for (int i = 0; i < sums; i++) append(r, ",SUM(%d)", i);
    append(r, ")");
}

static void add_wgmma_shapes(text *r, const geometry *g, bool is_sparse) {
    append(r, "#define EACH_WGMMA_SHAPE(apply)");
    int most = g->summer == SUM_UNSWAPPED ? BLOCK_ROWS : g->tiling.m,
        step = (int)smaller(g->row_step, most);
    for (int rows = step; rows < most + step; rows += step)
        add_wgmma_shape(r, (int)smaller(rows, most), g->a_from_smem, is_sparse);
    append(r, "\n");
}

static void add_roles(text *r, const problem *p) {
    int of_features = 0;
    append(r, "#define ROLE_NAMES ROLE_NONE");
    EACH_ROLE(role) {
        append(r, ", ROLE_");
        for (const char *c = operand_rules[role].name; *c; c++)
            append(r, "%c", *c >= 'a' ? *c - 'a' + 'A' : *c); /* in any locale */
        of_features |= operation_has(p->operation, operand_rules[role].feature.flag) << role;
    }
    append(r, "\n#define FEATURE_ROLES %d\n", of_features);
}

void product_recipe(const target *t, const problem *whole, const geometry *g,
                    char recipe[RECIPE_BYTES]) {
    const problem own = problem_of_kernel(whole, g), *p = &own;
    const layout *l = &p->layout;
    const constant constants[] = {
        {"BITS", l->bits},
        {"VALUES", l->values},
        {"ORDER", l->order},
        {"IS_SPARSE", l->is_sparse},
        {"HAS_ZEROS", l->has_zeros},
        {"HAS_OFFSETS", l->has_offsets},
        {"SUPER_SCALES", l->super_scales},
        {"W_SCALE_DTYPE", l->scale_dtype},
        {"W_SCALE_ROWS", l->scale_rows},
        {"BLOCK_GROUPS", l->block_groups},
        {"SCALES_IN_BLOCK", l->scales_in_block},
        {"ZEROS_IN_BLOCK", l->zeros_in_block},
        {"SUPERS_IN_BLOCK", l->super_scales_in_block},
        {"BLOCK_BYTES", l->block_bytes},
        {"TABLE_BY_EXPERT", l->experts && l->table_floats && !family_of(p->format.family)->table},
        {"MMA_DTYPE", g->mma_dtype},
        {"Y_DTYPE", (int)p->y_dtype},
        {"GATE", (int)(p->operation.flags & GATE_FLAGS)},
        {"W_SCALE_IN_EPILOGUE", l->has_row_scales},
        {"W_SCALE_IN_OPERAND", l->group && !g->scales_groups_in_sums},
        {"W_SCALE_IN_SUM", g->scales_groups_in_sums},
        {"FOLDS", l->by_quantize_x},
        {"X_SCALE_IN_EPILOGUE", l->x_codes && !l->x_group},
        {"X_SCALE_IN_SUM", l->x_group != 0},
        {"TILE_M", g->tiling.m},
        {"ROW_STEP", g->row_step},
        {"STRIPS", g->tiling.strips},
        {"WARPGROUPS_N", g->tiling.warpgroups_n},
        {"WARPGROUPS_K", g->tiling.warpgroups_k},
        {"CTAS_PER_SM", g->tiling.ctas},
        {"SPLITS_K", g->split_k > 1},
        {"RANGE_TURNS", g->range_turns},
        {"CHAIN_TURNS", g->chain_turns},
        {"VARIABLE_TILE_N", g->variable_tile_n},
        {"K_BLOCKS_PER_WARPGROUP", g->k_blocks_per_warpgroup},
        {"THREADS", g->threads},
        {"A_FROM_SMEM", g->a_from_smem},
        {"UNSWAPPED", g->summer == SUM_UNSWAPPED},
        {"FEEDS_X", g->feeds_x},
        {"USES_WGMMA", g->tiling.path == PATH_WGMMA},
        {"DEFERS_RELEASE", g->defers_release},
        {"UNROLLED_STAGES", g->unrolled_stages},
        {"CONSUMER_REGISTERS", g->consumer_registers},
        {"HELPER_REGISTERS", g->helper_registers},
        {"TABLE_AT", BARRIER_BYTES},
        {"JOIN_AT", g->join_at},
        {"SLOT_BYTES", g->slot_bytes},
        {"RING_AT", g->ring_at},
        {"STAGE_BYTES", g->stage_bytes},
    };
    static const char *const decoders[] = {"direct",       "uniform",      "subnormal",
                                           "e4m3",         "table_shared", "table_registers",
                                           "scaled_tables"};
    static const char *const summers[] = {"direct", "scaled", "unswapped"};
    static const char *const writers[] = {"direct", "tma", "unswapped", "cluster", "partial"};
    const char *const parts[][3] = {
        {"SCHEDULER", "schedule", l->experts ? "experts" : "dense"},
        {"LOADER", "load", g->tiling.path == PATH_AMPERE ? "async" : "tma"},
        {"FEEDER", "feed", g->feeds_x ? "rows" : "scales"},
        {"DECODER", "decode", decoders[g->decoder]},
        {"MULTIPLIER", "multiply", g->tiling.path == PATH_WGMMA ? "wgmma" : "mma"},
        {"SUMMER", "sum", summers[g->summer]},
        {"WRITER", "write", writers[g->writer]},
    };
    text r = start_recipe(t, constants, COUNT_OF(constants), recipe);
    for (int i = 0; i < COUNT_OF(parts); i++)
        append(&r, "#define %s \"cuda/kernels/%s_%s.cuh\"\n", parts[i][0], parts[i][1],
               parts[i][2]);
    add_roles(&r, p);
    if (g->tiling.path == PATH_WGMMA) add_wgmma_shapes(&r, g, l->is_sparse);
    append(&r, "#include \"cuda/kernels/product.cu\"\n");
}

void rows_recipe(const target *t, const rows_kind *kind, char recipe[RECIPE_BYTES]) {
    const constant constants[] = {
        {"FROM_DTYPE", kind->from_dtype},   {"TO_DTYPE", kind->to_dtype},
        {"X_CODES", kind->x_codes},         {"CODE_FORM", kind->code_form},
        {"HADAMARD", kind->hadamard},       {"GATHERS", kind->gathers},
        {"SCATTERS", kind->scatters},       {"BLOCK_SCALES", kind->block_scales},
        {"BY_EXPERT", kind->by_expert},     {"SCALES_FIRST", kind->scales_first},
        {"SCALES_LAST", kind->scales_last},
    };
    text r = start_recipe(t, constants, COUNT_OF(constants), recipe);
    append(&r, "#include \"cuda/kernels/rows.cu\"\n");
}

void weight_job_recipe(const target *t, const weight_job *job, char recipe[RECIPE_BYTES]) {
    const constant constants[] = {
        {"TASK", (int)job->task},
        {"BITS", job->layout.bits},
        {"VALUES", job->layout.values},
        {"ORDER", job->layout.order},
        {"IS_E2M1", job->layout.is_e2m1},
        {"DENSE_DTYPE", job->dense.dtype},
        {"IS_SPARSE", job->layout.is_sparse},
        {"THREADS", WEIGHT_JOB_THREADS},
    };
    text r = start_recipe(t, constants, COUNT_OF(constants), recipe);
    append(&r, "#include \"cuda/kernels/weights.cu\"\n");
}

void gate_recipe(const target *t, const problem *p, char recipe[RECIPE_BYTES]) {
    text r =
        start_recipe(t, &(constant){"GATE", (int)(p->operation.flags & GATE_FLAGS)}, 1, recipe);
    append(&r, "#include \"cuda/kernels/gate.cu\"\n");
}

void moe_recipe(const target *t, const moe_job *job, char recipe[RECIPE_BYTES]) {
    const constant constants[] = {{"MOE_DTYPE", job->x.dtype},
                                  {"WEIGHTS_DTYPE", job->weights.dtype}};
    text r = start_recipe(t, constants, COUNT_OF(constants), recipe);
    append(&r, "#include \"cuda/kernels/moe.cu\"\n");
}
