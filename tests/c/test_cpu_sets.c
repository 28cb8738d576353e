/* Each instruction set: its quantizer against the generic one, which runs the code that the GPU
 * runs, and its sums against the reference and each other. */
#include "harness.h"

#include <string.h>

static nmm_context *open_set(const char *arch, int threads) {
    nmm_context *context = NULL;
    nmm_context_options options = {.device = "cpu", .arch = arch, .threads = threads};
    nmm_status status = nmm_context_create(&options, &context);
    if (status == NMM_UNAVAILABLE) skip();
    assert_ok(status);
    return context;
}

static nmm_weight quantized(nmm_context *context, const nmm_format *format, const nmm_array *dense,
                            const nmm_quantize_options *options) {
    nmm_format_info info = {0};
    assert_ok(nmm_format_describe(format, &info));
    nmm_weight weight = {*format, temporary(info.packed_bytes, 1), info.packed_bytes, {0}};
    memset(weight.data, POISON, weight.bytes);
    assert_ok(nmm_quantize(context, dense, options, &weight, NULL));
    return weight;
}

static void check_quantizer(const char *arch) {
    static const char *const schemes[] = {
        "w4a8",       "w4a8-g32", "w8a8",       "fp8",     "fp8-b128", "fp8a16-g64", "w2a16-g32-zp",
        "w3a16-g256", "w4a16-zp", "w8a16-g128", "nf4-g64", "lut3",     "lut2x2-g32", "lut4x2-g128"};
    const int64_t n = 131, k = 301;
    nmm_context *vector = open_set(arch, 3), *generic = open_set("generic", 1);
    generator g = {1};
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        nmm_format format = format_of(schemes[i], n, k);
        ref_weight example = random_weight(&g, &format, ANY_VALUES);
        nmm_array importance = random_floats(&g, NMM_F32, 1, k, ANY_VALUES);
        for (int64_t j = 0; j < k; j++) ((float *)importance.data)[j] = random_between(&g, 0, 1);
        for (int effort = 0; effort < 3; effort++) {
            nmm_array dense = random_floats(&g, NMM_F32 + (effort + i) % 3, n, k, ANY_VALUES);
            nmm_quantize_options options = {.table = callers_plain(&example).table,
                                            .search = effort > 0};
            if (effort > 1) options.importance = importance;
            nmm_weight expected = quantized(generic, &format, &dense, &options);
            nmm_weight got = quantized(vector, &format, &dense, &options);
            if (memcmp(got.data, expected.data, got.bytes) != 0)
                fail_msg("%s differs at effort %d", schemes[i], effort);
        }
    }
    nmm_context_destroy(generic);
    nmm_context_destroy(vector);
}

TEST(avx2_quantizes_to_the_same_bytes) { check_quantizer("avx2"); }
TEST(avx512_quantizes_to_the_same_bytes) { check_quantizer("avx512"); }
TEST(neon_quantizes_to_the_same_bytes) { check_quantizer("neon"); }

static void fill_bytes(const nmm_array *a, int byte) {
    memset(a->data, byte, (size_t)(a->rows * a->row_stride));
}

/* Each config must be right under quantize_x, and all in the same bits. */
static void check_int8_configs(nmm_context *context, fixture *f) {
    nmm_problem problem = problem_of(place(f));
    config_list *list = temporary(1, sizeof *list);
    assert_ok(list_every_config(context, &problem, NMM_QUANTIZE_X_INT8, list));
    nmm_array first = {0};
    for (int i = 0; i < list->count; i++) {
        nmm_plan_options options = {.config = list->items[i].name, .flags = NMM_QUANTIZE_X_INT8};
        f->call.y = poisoned(NMM_F32, f->p.m, f->p.n);
        assert_ok(nmm_linear(context, &f->call, &options));
        nmm_array y = assert_right(f);
        if (i) assert_ok(expect_same_bits(options.config, &y, &first));
        else first = y;
    }
}

/* Random codes never fill a 16-bit sum. The least and the greatest ones, all through a row, do. */
static void check_extreme_codes(const char *arch) {
    static const char *const schemes[] = {"w4a8-g128", "w4a16", "w4a16-g128-zp", "w3a16-g32-zp",
                                          "nf4-g128",  "mxfp4", "nvfp4",         "q4_k",
                                          "q5_1",      "q6_k"};
    nmm_context *context = open_set(arch, 1);
    generator g = {3};
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        fixture *f = new_fixture(format_of(schemes[i], 70, 640), 5, NMM_F32, NMM_F32);
        ref_follow_flags(&f->w, NMM_QUANTIZE_X_INT8);
        random_x(&g, &f->p, NMM_I8, f->p.m, ANY_VALUES);
        check_int8_configs(context, f);
        int most = (1 << f->w.bits) - 1;
        const int codes[] = {0, most / 2, most}; /* e2m1's greatest is the second */
        for (int turn = 0; turn < 6; turn++) {
            fill_bytes(&f->w.plain.codes, codes[turn / 2]);
            if (f->w.format.has_zeros) fill_bytes(&f->w.plain.zeros, most - codes[turn / 2]);
            fill_bytes(&f->p.x, turn % 2 ? INT8_MAX : INT8_MIN);
            check_int8_configs(context, f);
        }
    }
    nmm_context_destroy(context);
}

TEST(generic_sums_extreme_codes) { check_extreme_codes("generic"); }
TEST(avx2_sums_extreme_codes) { check_extreme_codes("avx2"); }
TEST(avx512_sums_extreme_codes) { check_extreme_codes("avx512"); }
TEST(neon_sums_extreme_codes) { check_extreme_codes("neon"); }

/* More threads cut both M and N finer, and 1030 rows take two slabs of workspace. */
static void check_threads(nmm_context *context, const char *scheme, int64_t m) {
    const int64_t n = 520, k = 1100;
    generator g = {2};
    nmm_format format = format_of(scheme, n, k);
    nmm_array dense = random_floats(&g, NMM_F32, n, k, ANY_VALUES);
    nmm_weight weight = quantized(context, &format, &dense, NULL);
    nmm_call call = {.weight = &weight, .x = random_floats(&g, NMM_F32, m, k, ANY_VALUES)};
    nmm_problem problem = {format, NMM_F32, NMM_F32, m, m, {0}};
    char names[MAX_CONFIGS][NMM_NAME_BYTES];
    int64_t count = 0;
    assert_ok(nmm_list_configs(context, &problem, NULL, names, MAX_CONFIGS, &count));
    assert_true(count > 0);
    for (int64_t i = 0; i < count; i++) {
        const void *alone = NULL;
        for (int threads = 1; threads <= 9; threads *= 3) {
            call.y = random_floats(&g, NMM_F32, m, n, ANY_VALUES);
            assert_ok(nmm_context_set_threads(context, threads));
            assert_ok(nmm_linear(context, &call, &(nmm_plan_options){.config = names[i]}));
            if (!alone) alone = call.y.data;
            else if (memcmp(call.y.data, alone, m * n * sizeof(float)) != 0)
                fail_msg("%s with %s differs on %d threads", scheme, names[i], threads);
        }
    }
}

TEST(threads_change_no_bit) {
    static const int64_t ms[] = {1, 13, 77, 1030};
    nmm_context *context = open_set(NULL, 0);
    for (size_t i = 0; i < sizeof ms / sizeof *ms; i++) {
        check_threads(context, "w4a8-g64", ms[i]);
        check_threads(context, "nf4-g64", ms[i]);
    }
    nmm_context_destroy(context);
}

TEST(an_unknown_set_is_refused_with_those_that_work) {
    nmm_context *context = NULL;
    nmm_context_options options = {.device = "cpu", .arch = "mmx"};
    assert_fails(nmm_context_create(&options, &context), NMM_UNAVAILABLE, "generic");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        RUN(avx2_quantizes_to_the_same_bytes),
        RUN(avx512_quantizes_to_the_same_bytes),
        RUN(neon_quantizes_to_the_same_bytes),
        RUN(generic_sums_extreme_codes),
        RUN(avx2_sums_extreme_codes),
        RUN(avx512_sums_extreme_codes),
        RUN(neon_sums_extreme_codes),
        RUN(threads_change_no_bit),
        RUN(an_unknown_set_is_refused_with_those_that_work),
    };
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
