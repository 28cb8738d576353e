/* Compiles kernels for every supported architecture, which needs NVRTC but no GPU. A kernel fails
 * if it spills registers, or if the assembler had to serialize its wgmma instructions. */
#include "harness.h"

#include <stdlib.h>

#include "core/check.h"
#include "core/parallel.h"
#include "cuda/libraries.h"
#include "cuda/product.h"
#include "tune/choose.h"

#define MAX_RECIPES 512

typedef struct example {
    const char *scheme;
    nmm_dtype x, y, scales;
    uint32_t flags;
    int experts;
} example;

/* Every decoder, summer and MMA type, and each dtype of Y. */
static const example examples[] = {
    {"w4a16-g128", NMM_BF16, NMM_BF16, NMM_BF16, 0, 0},
    {"w4a8", NMM_BF16, NMM_BF16, NMM_F32, 0, 0},
    {"nf4-g64", NMM_F16, NMM_F16, NMM_F16, 0, 0},
    {"fp8", NMM_E4M3, NMM_BF16, NMM_F32, 0, 0},
    {"w3a16-g32-zp", NMM_F16, NMM_F32, NMM_BF16, 0, 0},
    {"w4a4-h512", NMM_F32, NMM_F16, NMM_F32, 0, 0},
    {"w8a8", NMM_I8, NMM_F32, NMM_BF16, 0, 0},
    {"lut3x2-g256-h64", NMM_F32, NMM_F32, NMM_F32, 0, 0},
    {"fp8-b128", NMM_F16, NMM_F16, NMM_F32, 0, 0},
    {"w8a16-zp", NMM_BF16, NMM_BF16, NMM_F32, 0, 0},
    {"w4a8-g32", NMM_I8, NMM_BF16, NMM_F16, 0, 0},
    {"nf2-g128", NMM_BF16, NMM_BF16, NMM_BF16, 0, 0},
    {"fp8a16-g128", NMM_F16, NMM_F16, NMM_F32, 0, 0},
    {"w2a16-g64", NMM_BF16, NMM_BF16, NMM_F16, 0, 0},
    {"fp8", NMM_BF16, NMM_BF16, NMM_F32, NMM_FAST_ACCUMULATION, 0},
    {"w4a4", NMM_I4, NMM_BF16, NMM_F32, 0, 0},
    {"w4a16-g64", NMM_F16, NMM_F16, NMM_F16, NMM_BATCH_INVARIANT, 0},
    {"w4a8", NMM_I8, NMM_BF16, NMM_F32, NMM_WITH_RESIDUAL, 0},
    {"nf4-g128", NMM_BF16, NMM_F32, NMM_BF16, NMM_WITH_RESIDUAL, 0},
    {"w4a16-g128", NMM_BF16, NMM_BF16, NMM_BF16, 0, 128},
    {"lut4-g64", NMM_F16, NMM_F16, NMM_F16, 0, 8},
    {"w4a16-g128", NMM_BF16, NMM_BF16, NMM_BF16, NMM_SILU | NMM_GATED, 128},
    {"mxfp4", NMM_F16, NMM_F16, NMM_U8, 0, 0},
    {"nvfp4", NMM_BF16, NMM_BF16, NMM_U8, 0, 0},
    {"w8a8", NMM_I8, NMM_F16, NMM_F32, NMM_GELU | NMM_WITH_RESIDUAL, 0},
    {"w4a16-g128-zp", NMM_BF16, NMM_BF16, NMM_F16, NMM_QUANTIZE_X_INT8, 0},
    {"nf4-g64", NMM_BF16, NMM_BF16, NMM_BF16, NMM_QUANTIZE_X_FP8, 0},
    {"q4_k", NMM_BF16, NMM_BF16, NMM_U8, 0, 0},
    {"q6_k", NMM_F16, NMM_F16, NMM_U8, 0, 0},
    {"w4a16-g128-s24", NMM_BF16, NMM_BF16, NMM_BF16, 0, 0},
    {"fp8-s24", NMM_BF16, NMM_BF16, NMM_F32, 0, 0},
    {"nf4-g64", NMM_BF16, NMM_BF16, NMM_BF16, NMM_QUANTIZE_X_INT8, 0},
    {"w4a16-g128", NMM_F16, NMM_F16, NMM_F16, NMM_QUANTIZE_X_INT8, 0},
    {"w4a16-g128", NMM_BF16, NMM_BF16, NMM_BF16, NMM_QUANTIZE_X_INT8 | NMM_SILU | NMM_GATED, 0},
    {"fp8-b128", NMM_E4M3, NMM_BF16, NMM_F32, NMM_WITH_RESIDUAL, 0},
};

typedef struct batch {
    target target;
    int count;
    atomic_int failures;
    char labels[MAX_RECIPES][LABEL_BYTES], recipes[MAX_RECIPES][RECIPE_BYTES];
} batch;

static problem problem_for(const example *e) {
    nmm_problem given = {format_of(e->scheme, 4096, 4096), e->x, e->y, .max_m = 1};
    given.format.scale_dtype = e->scales;
    given.format.experts = e->experts;
    given.format.has_perm = e->experts != 0;
    given.format.has_smoothing = !strncmp(e->scheme, "w4a4", 4) && e->x != NMM_I4;
    problem p;
    assert_ok(check_problem(&given, &(nmm_plan_options){.flags = e->flags}, &p));
    return p;
}

static char *next_recipe(batch *b, const example *e, const char *what) {
    assert_true(b->count < MAX_RECIPES);
    snprintf(b->labels[b->count], LABEL_BYTES, "sm_%d %s %s", b->target.arch, e->scheme, what);
    return b->recipes[b->count++];
}

/* The examples take turns at the configs, so that the `every`-th part of all pairs is compiled. */
static void add_products(batch *b, int every, int example_count) {
    config_list *list = temporary(1, sizeof *list);
    for (int i = 0; i < example_count; i++) {
        problem p = problem_for(&examples[i]);
        list_target_configs(&b->target, &p, list);
        if (examples[i].flags & NMM_QUANTIZE_X_FP8 && !multiplies_fp8(&b->target)) {
            assert_int_equal(list->count, 0);
            continue;
        }
        assert_true(list->count > 0);
        for (int j = 13 * i % every; j < list->count; j += every) {
            geometry g = config_geometry(&b->target, &p, &list->items[j]);
            product_recipe(&b->target, &p, &g, next_recipe(b, &examples[i], list->items[j].name));
            if (b->count % 3 == 0 && !examples[i].experts && fit_row_feeder(&p, &g))
                product_recipe(&b->target, &p, &g,
                               next_recipe(b, &examples[i], list->items[j].name));
        }
    }
}

static void add_other_kernels(batch *b, int first, int every) {
    for (int i = first; i < COUNT_OF(examples); i += every) {
        problem p = problem_for(&examples[i]);
        rows_kind kind = pass_kind(&p, mma_dtype_of(&b->target, &p));
        rows_recipe(&b->target, &kind, next_recipe(b, &examples[i], "activation pass"));
        weight_job job = {.layout = p.layout, .task = (weight_task)(i % WEIGHT_TASKS)};
        weight_job_recipe(&b->target, &job, next_recipe(b, &examples[i], "weight job"));
        if (examples[i].flags & NMM_GATED)
            gate_recipe(&b->target, &p, next_recipe(b, &examples[i], "gate"));
        if (examples[i].experts)
            moe_recipe(&b->target, &(moe_job){.x.dtype = (int)p.x_dtype, .weights.dtype = NMM_F32},
                       next_recipe(b, &examples[i], "steps of moe"));
    }
}

static bool is_clean(const char *log) {
    const char *marker = " bytes spill stores", *found = strstr(log, marker);
    if (!found || strstr(log, "C75")) return false; /* the warnings on wgmma and setmaxnreg */
    for (; found; found = strstr(found + 1, marker))
        if (strncmp(found - 2, " 0", 2) != 0) return false;
    return true;
}

static void compile_one(void *argument, int64_t item, int worker) {
    (void)worker;
    batch *b = argument;
    blob cubin = {0};
    char *log = NULL;
    nmm_status status = compile_recipe(b->recipes[item], b->target.real_sm, &cubin, &log);
    if (status != NMM_OK || !cubin.bytes || !is_clean(log)) {
        fprintf(stderr, "%s:\n%s\n", b->labels[item], log ? log : nmm_last_error());
        b->failures++;
    }
    free(cubin.data);
    free(log);
}

static void compile_target(target t, int every_product, int first_other, int every_other) {
    batch *b = temporary(1, sizeof *b);
    b->target = t;
    blob empty = {0}; /* an older NVRTC does not know the newest cards */
    if (compile_recipe("", b->target.real_sm, &empty, NULL) == NMM_UNAVAILABLE) skip();
    free(empty.data);
    add_products(b, every_product, every_product < MAX_CONFIGS ? COUNT_OF(examples) : 2);
    add_other_kernels(b, first_other, every_other);
    parallel_run(under_test.device, host_cores(), b->count, compile_one, b);
    assert_int_equal(b->failures, 0);
}

static void compile_for(const char *arch, int every_product, int first_other, int every_other) {
    target t;
    assert_ok(named_target(arch, &t));
    compile_target(t, every_product, first_other, every_other);
}

TEST(sm_90a) { compile_for("sm_90a", 17, 0, 1); }
TEST(sm_80) { compile_for("sm_80", 23, 0, 2); }
TEST(sm_86) { compile_for("sm_86", 67, 1, 8); }
TEST(sm_89) { compile_for("sm_89", 67, 3, 8); }
TEST(sm_100) { compile_for("sm_100", 71, 1, 8); }
TEST(sm_120) { compile_for("sm_120", 71, 2, 8); }

/* Each of these runs the code of one above, so a few kernels show that NVRTC takes it. */
TEST(sm_87) { compile_for("sm_87", MAX_CONFIGS, 0, 16); }
TEST(sm_103) { compile_for("sm_103", MAX_CONFIGS, 1, 16); }
TEST(sm_110) { compile_for("sm_110", MAX_CONFIGS, 2, 16); }
TEST(sm_121) { compile_for("sm_121", MAX_CONFIGS, 3, 16); }

TEST(blackwells_code_for_hopper) {
    target t;
    assert_ok(named_target("sm_100", &t));
    t.real_sm = 90;
    compile_target(t, MAX_CONFIGS, 5, 16);
}

TEST(a_spill_is_noticed) {
    const char *recipe =
        "extern \"C\" __global__ void __launch_bounds__(1024, 2) k(volatile float *x) {\n"
        "float v[64];\n#pragma unroll\nfor (int i = 0; i < 64; i++) v[i] = x[i];\n"
        "#pragma unroll\nfor (int i = 0; i < 64; i++) x[i] = v[63 - i]; }";
    blob cubin;
    char *log;
    assert_ok(compile_recipe(recipe, 90, &cubin, &log));
    assert_false(is_clean(log));
    free(cubin.data);
    free(log);
}

TEST(a_compile_error_is_quoted) {
    blob cubin;
    assert_fails(compile_recipe("no such code", 90, &cubin, NULL), NMM_COMPILE_FAILED, "kernel.cu");
}

int main(int argc, char **argv) {
    char description[256];
    if (nvrtc_describe(description, sizeof description) != NMM_OK) {
        fprintf(stderr, "%s\n", nmm_last_error());
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {RUN(sm_90a),
                                       RUN(sm_80),
                                       RUN(sm_86),
                                       RUN(sm_89),
                                       RUN(sm_100),
                                       RUN(sm_120),
                                       RUN(sm_87),
                                       RUN(sm_103),
                                       RUN(sm_110),
                                       RUN(sm_121),
                                       RUN(blackwells_code_for_hopper),
                                       RUN(a_spill_is_noticed),
                                       RUN(a_compile_error_is_quoted)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
