/* An operation on weights with a bad operand says which, and why, and writes nothing. */
#include "harness.h"

enum { N = 5, K = 64 };

static nmm_weight empty_weight(nmm_format format) {
    nmm_format_info info;
    assert_ok(nmm_format_describe(&format, &info));
    nmm_array packed = poisoned(NMM_U8, 1, (int64_t)info.packed_bytes);
    return weight_at(&format, &packed);
}

static void assert_still_empty(const nmm_weight *w) {
    assert_untouched((nmm_array){w->data, NMM_U8, 1, (int64_t)w->bytes, (int64_t)w->bytes, 1, {0}});
}

static nmm_status pack(const ref_weight *w) {
    nmm_plain plain = callers_plain(w);
    nmm_array *members[] = {&plain.codes, &plain.scales,  &plain.zeros,    &plain.table,
                            &plain.perm,  &plain.x_scale, &plain.smoothing};
    for (int i = 0; i < COUNT_OF(members); i++) *members[i] = on_device(*members[i]);
    nmm_weight weight = empty_weight(w->format);
    nmm_status status = nmm_pack(under_test.device, &plain, &weight, NULL);
    assert_still_empty(&weight);
    return status;
}

/* Packs a random weight `w` with one change. */
#define assert_pack_refused(format, change, operand, rule)                                         \
    do {                                                                                           \
        ref_weight w = new_fixture(format, 1, NMM_F32, NMM_F32)->w;                                \
        (change);                                                                                  \
        assert_refused(pack(&w), operand, rule);                                                   \
    } while (0)

TEST(packing_short_or_missing_members) {
    nmm_format zeros = format_of("w4a16-g32-zp", N, K), table = format_of("lut4", N, K);
    assert_pack_refused(zeros, w.plain.codes.cols--, "codes", "it must be [5, 64]");
    assert_pack_refused(zeros, w.plain.byte_codes = 0, "codes", "it must be [5, 32]");
    assert_pack_refused(zeros, w.plain.scales.cols--, "scales", "it must be [5, 2]");
    assert_pack_refused(zeros, w.plain.scales.dtype = NMM_BF16, "scales", "it must be fp16");
    assert_pack_refused(zeros, w.plain.zeros.rows--, "zeros", "it must be [5, 2]");
    assert_pack_refused(zeros, w.plain.zeros.data = NULL, "zeros", "missing");
    assert_pack_refused(table, w.plain.table.cols--, "table", "it must be [1, 16]");
    assert_pack_refused(table, w.plain.zeros = w.plain.codes, "zeros", "format has none");
}

TEST(packing_values_out_of_range) {
    nmm_format zeros = format_of("w4a16-g32-zp", N, K), all = format_of("fp8", N, K);
    all.has_perm = all.has_x_scale = 1;
    assert_pack_refused(zeros, set_element(&w.plain.codes, 4, 63, 16), "codes", "[4, 63] is 16");
    assert_pack_refused(zeros, set_element(&w.plain.zeros, 1, 1, 16), "zeros", "below 16");
    assert_pack_refused(zeros, set_element(&w.plain.scales, 2, 0, INFINITY), "scales",
                        "[2, 0] is inf");
    assert_pack_refused(format_of("lut2", N, K), set_element(&w.plain.table, 0, 3, NAN), "table",
                        "finite");
    assert_pack_refused(all, set_element(&w.plain.codes, 0, 0, 0xFF), "codes", "NaN in e4m3");
    assert_pack_refused(all, fill(&w.plain.perm, 3), "perm", "must occur once");
    assert_pack_refused(all, set_element(&w.plain.perm, 0, 9, K), "perm", "element 9 is 64");
    assert_pack_refused(all, fill(&w.plain.x_scale, 0), "x_scale", "above zero");
    nmm_format smooth = format_of("w4a4", N, K);
    smooth.has_smoothing = 1;
    assert_pack_refused(smooth, set_element(&w.plain.smoothing, 0, 7, 2), "smoothing", "7 is 2");
    assert_pack_refused(smooth, fill(&w.plain.smoothing, NAN), "smoothing", "from 2^-16 to 1");
}

static nmm_array filled(nmm_dtype dtype, int64_t rows, int64_t cols, float value) {
    nmm_array host = new_array(dtype, rows, cols);
    fill(&host, value);
    return host;
}

static nmm_status quantize(const char *scheme, nmm_array host, nmm_quantize_options options) {
    nmm_array dense = on_device(host);
    nmm_weight weight = empty_weight(format_of(scheme, N, K));
    nmm_status status = nmm_quantize(under_test.device, &dense, &options, &weight, NULL);
    assert_still_empty(&weight);
    return status;
}

TEST(quantizing) {
    const nmm_quantize_options none = {0};
    nmm_array ones = filled(NMM_F32, N, K, 1), spoiled = filled(NMM_BF16, N, K, 1);
    set_element(&spoiled, 4, 2, NAN);
    assert_refused(quantize("w4a8", spoiled, none), "dense", "[4, 2] is ");
    set_element(&spoiled, 3, 60, -INFINITY);
    assert_refused(quantize("nf4-h64", spoiled, none), "dense", "[3, 60] is -inf");
    assert_refused(quantize("w4a16-g32", filled(NMM_F32, N, K, 1e9F), none), "dense",
                   "too large for the scale dtype");
    assert_refused(quantize("w4a8", filled(NMM_F32, K, N, 1), none), "dense", "it must be [5, 64]");
    assert_refused(quantize("w4a8", filled(NMM_I8, N, K, 1), none), "dense", "dtype is int8");
    assert_refused(quantize("lut4", ones, none), "table is missing", "fit_table");
    nmm_quantize_options options = {.table = on_device(filled(NMM_F32, 1, 16, 0))};
    assert_refused(quantize("lut4", ones, options), "table", "all zeros");
    assert_refused(quantize("nf4", ones, options), "table", "format has none");
    options = (nmm_quantize_options){.importance = on_device(filled(NMM_F32, 1, K, -1))};
    assert_refused(quantize("nf4", ones, options), "importance", "search");
    options.search = 1;
    assert_refused(quantize("nf4", ones, options), "importance", "not negative");
}

TEST(fitting_a_table) {
    nmm_array dense = on_device(filled(NMM_F32, N, K, NAN)), table = poisoned(NMM_F32, 1, 16);
    nmm_format fixed = format_of("nf4", N, K), smaller = format_of("lut3", N, K),
               right = format_of("lut4", N, K);
    assert_refused(nmm_fit_table(under_test.device, &fixed, &dense, NULL, &table, NULL), "format",
                   "lut schemes");
    assert_refused(nmm_fit_table(under_test.device, &smaller, &dense, NULL, &table, NULL), "table",
                   "it must be [1, 8]");
    assert_refused(nmm_fit_table(under_test.device, &right, &dense, NULL, &table, NULL), "dense",
                   "finite");
    assert_untouched(table);
}

static fixture *placed(const char *scheme, int64_t n) {
    return place(new_fixture(format_of(scheme, n, K), 3, NMM_F32, NMM_F32));
}

TEST(unpacking_and_dequantizing) {
    nmm_weight weight = placed("w4a16-g32", N)->weight;
    nmm_plain plain = {.codes = poisoned(NMM_U8, N, K / 2), .scales = poisoned(NMM_F16, N, 1)};
    assert_refused(nmm_unpack(under_test.device, &weight, &plain, NULL), "scales",
                   "it must be [5, 2]");
    assert_untouched(plain.codes);
    nmm_array dense = poisoned(NMM_F32, N, K), narrow = poisoned(NMM_F32, N, K - 1);
    assert_refused(nmm_dequantize(under_test.device, &weight, &narrow, NULL), "dense",
                   "it must be [5, 64]");
    assert_refused(nmm_dequantize(under_test.device, &weight, NULL, NULL), "dense", "NULL");
    weight.bytes--;
    assert_refused(nmm_dequantize(under_test.device, &weight, &dense, NULL), "weight", "it needs");
    assert_untouched(dense);
    assert_untouched(narrow);
}

static nmm_status join(const char *scheme, int64_t n, const fixture *first, const fixture *second) {
    nmm_weight parts[] = {first->weight, second->weight},
               joined = empty_weight(format_of(scheme, n, K));
    assert_refused(nmm_concat(under_test.device, parts, 0, &joined, NULL), "count", "it is 0");
    nmm_status status = nmm_concat(under_test.device, parts, 2, &joined, NULL);
    assert_still_empty(&joined);
    return status;
}

TEST(joining) {
    assert_refused(join("nf4", 9, placed("nf4", 4), placed("nf3", 5)), "parts[1]", "scheme");
    assert_refused(join("nf4", 10, placed("nf4", 4), placed("nf4", 5)), "joined", "9 rows");
    assert_refused(join("lut4", 9, placed("lut4", 4), placed("lut4", 5)), "parts[1]", "table");
    assert_refused(join("fp8-b128", 9, placed("fp8-b128", 4), placed("fp8-b128", 5)), "parts[0]",
                   "multiple of 128");
}

static nmm_status quantize_x(const char *scheme, nmm_array codes, nmm_array scales) {
    const fixture *f = placed(scheme, N);
    nmm_status status =
        nmm_quantize_activations(under_test.device, &f->weight, &f->call.x, &codes, &scales, NULL);
    assert_untouched(codes);
    assert_untouched(scales);
    return status;
}

TEST(quantizing_activations) {
    nmm_array codes = poisoned(NMM_I8, 3, K), scales = poisoned(NMM_F32, 3, 1);
    assert_refused(quantize_x("nf4", codes, scales), "weight", "floating point");
    assert_refused(quantize_x("fp8", codes, scales), "codes", "it must be e4m3");
    assert_refused(quantize_x("w8a8", codes, poisoned(NMM_F32, 2, 1)), "scales",
                   "it must be [3, 1]");
    assert_refused(quantize_x("w8a8", codes, poisoned(NMM_F16, 3, 1)), "scales", "it must be fp32");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(packing_short_or_missing_members),
                                       RUN(packing_values_out_of_range),
                                       RUN(quantizing),
                                       RUN(fitting_a_table),
                                       RUN(unpacking_and_dequantizing),
                                       RUN(joining),
                                       RUN(quantizing_activations)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
