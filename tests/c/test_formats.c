/* Names of schemes, what they imply, and the making of contexts. */
#include "harness.h"

static nmm_format_info describe(const char *scheme, int64_t n, int64_t k) {
    nmm_format format = format_of(scheme, n, k);
    nmm_format_info info;
    assert_ok(nmm_format_describe(&format, &info));
    return info;
}

TEST(names_ignore_case_and_come_back_in_lower_case) {
    nmm_format f = format_of("W4A16-G64-ZP-H128", 3, 256);
    assert_true(f.family == NMM_W4A16 && f.group == 64 && f.has_zeros && f.hadamard == 128);
    assert_string_equal(describe("W4A16-G64-ZP-H128", 3, 256).scheme, "w4a16-g64-zp-h128");
    assert_int_equal(format_of("fp8-B128-h2", 1, 2).family, NMM_FP8_B128);
}

TEST(only_group_scales_take_the_dense_dtype) {
    assert_int_equal(format_of("nf4-g64", 1, 1).scale_dtype, NMM_F16);
    assert_int_equal(format_of("nf4", 1, 1).scale_dtype, NMM_F32);
    assert_int_equal(format_of("fp8-b128", 1, 1).scale_dtype, NMM_F32);
}

static void assert_shape(nmm_array a, nmm_dtype dtype, int64_t rows, int64_t cols) {
    assert_int_equal(a.dtype, dtype);
    assert_int_equal(a.rows, rows);
    assert_int_equal(a.cols, cols);
}

TEST(the_plain_form_has_the_saved_shapes) {
    nmm_plain plain = describe("w3a16-g32-zp", 5, 33).plain;
    assert_shape(plain.codes, NMM_U8, 5, 13);
    assert_shape(plain.scales, NMM_F16, 5, 2);
    assert_shape(plain.zeros, NMM_U8, 5, 2);
    assert_shape(describe("lut3x2", 5, 33).plain.table, NMM_F32, 64, 2);
    assert_shape(describe("nf4", 5, 33).plain.table, NMM_DTYPE_NONE, 0, 0);
    nmm_format_info blocks = describe("fp8-b128", 129, 257);
    assert_shape(blocks.plain.scales, NMM_F32, 2, 3);
    assert_true(blocks.x_code_dtype == NMM_E4M3 && blocks.x_scale_cols == 3);
}

TEST(three_bits_take_three_bits) {
    assert_int_equal(describe("w3a16-g128", 4096, 4096).packed_bytes,
                     4096 * (4096 * 3 / 8 + 32 * 2 + 2));
}

TEST(bad_formats_are_refused) {
    const struct {
        const char *scheme;
        int64_t n, k;
        const char *operand, *rule;
    } bad[] = {{"", 1, 1, "scheme", "unknown"},
               {"w5a16", 1, 1, "scheme", "w4a16"},
               {"w4a16-g100", 1, 1, "scheme", "32, 64, 128 or 256"},
               {"w4a16-zp-g64", 1, 1, "scheme", "in that order"},
               {"w4a16-g", 1, 1, "scheme", "suffixes"},
               {"w4a16-g99999999999999999999", 1, 1, "scheme", "suffixes"},
               {"w8a8-g64", 1, 1, "scheme", "takes no -g64"},
               {"nf4-zp", 1, 1, "scheme", "takes no -zp"},
               {"w4a4-h48", 1, 96, "scheme", "power of two"},
               {"w4a4-h65536", 1, 65536, "scheme", "32768"},
               {"w4a4-h64", 1, 96, "scheme", "must divide K"},
               {"w4a8", 0, 1, "format", "N and K must be from 1"},
               {"w4a8", 1, -1, "format", "N and K must be from 1"},
               {"w8a8", 1, 131072, "format", "could wrap"},
               {NULL, 1, 1, "scheme", "NULL"}};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        nmm_format format = {.n = 77};
        assert_refused(nmm_format_parse(bad[i].scheme, bad[i].n, bad[i].k, NMM_F16, &format),
                       bad[i].operand, bad[i].rule);
        assert_int_equal(format.n, 77);
    }
    nmm_format format = format_of("nf4", 1, 1);
    nmm_format_info info;
    assert_refused(nmm_format_parse("nf4", 1, 1, NMM_I8, &format), "dense_dtype",
                   "fp32, fp16 or bf16");
    assert_refused(nmm_format_describe(&format, NULL), "info", "NULL");
    format.has_x_scale = 1;
    assert_refused(nmm_format_describe(&format, &info), "x_scale", "takes none");
    format.family = (nmm_family)99;
    assert_refused(nmm_format_describe(&format, &info), "format", "family 99");
    format.reserved[COUNT_OF(format.reserved) - 1] = 1;
    assert_refused(nmm_format_describe(&format, &info), "format", "reserved");
}

TEST(bad_contexts_are_refused) {
    nmm_context *made = NULL;
    assert_refused(nmm_context_create(&(nmm_context_options){.device = "tpu"}, &made), "device",
                   "cpu, cuda or cuda:N");
    assert_refused(nmm_context_create(&(nmm_context_options){.threads = -1}, &made), "threads",
                   "from 0");
    assert_refused(nmm_context_create(&(nmm_context_options){.reserved[0] = 1}, &made), "options",
                   "reserved");
    assert_fails(nmm_context_create(&(nmm_context_options){.device = "cpu", .arch = "z80"}, &made),
                 NMM_UNAVAILABLE, "z80");
    assert_fails(nmm_context_create(&(nmm_context_options){.device = "cuda:999"}, &made),
                 NMM_UNAVAILABLE, "");
    assert_null(made);
    assert_refused(nmm_context_create(NULL, NULL), "context", "NULL");
    assert_refused(nmm_context_describe(under_test.device, NULL), "info", "NULL");
    assert_refused(nmm_context_set_threads(NULL, 1), "context", "NULL");
    nmm_context_destroy(NULL);
}

TEST(bad_memory_calls_are_refused) {
    void *data = NULL;
    assert_refused(nmm_allocate(under_test.device, 1, NULL), "data", "NULL");
    assert_fails(nmm_allocate(under_test.device, SIZE_MAX / 4, &data), NMM_OUT_OF_MEMORY, "memory");
    assert_refused(nmm_copy(under_test.device, NULL, "x", 1, NULL), "to", "NULL");
    assert_refused(nmm_free(NULL, data), "context", "NULL");
    assert_refused(nmm_synchronize(NULL, NULL), "context", "NULL");
    assert_ok(nmm_free(under_test.device, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {RUN(names_ignore_case_and_come_back_in_lower_case),
                                       RUN(only_group_scales_take_the_dense_dtype),
                                       RUN(the_plain_form_has_the_saved_shapes),
                                       RUN(three_bits_take_three_bits),
                                       RUN(bad_formats_are_refused),
                                       RUN(bad_contexts_are_refused),
                                       RUN(bad_memory_calls_are_refused)};
    open_test_device(0, NULL);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
