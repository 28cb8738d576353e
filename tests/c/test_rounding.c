/* nmm_round_columns, against a plain loop over every code. */
#include "harness.h"

#include <math.h>

enum { N = 70, K = 160, B = 100 };

static nmm_rounding random_rounding(void) {
    generator g = {7};
    nmm_rounding r = {new_array(NMM_I32, 1, B), new_array(NMM_F32, B, B), new_array(NMM_F32, N, B),
                      new_array(NMM_F32, N, B), new_array(NMM_U8, N, B)};
    for (int j = 0; j < B; j++) {
        set_element(&r.columns, 0, j, (float)(j * 37 % K));
        for (int i = 0; i < B; i++)
            set_element(&r.feedback, j, i, i > j ? (float)(random_below(&g, 21) - 10) / 256 : NAN);
    }
    return r;
}

static nmm_rounding placed(nmm_rounding r) {
    return (nmm_rounding){on_device(r.columns), on_device(r.feedback), on_device(r.targets),
                          on_device(r.errors), on_device(r.codes)};
}

/* W[row, col] under another code. */
static float value_under(const ref_weight *w, int row, int col, int code) {
    float values[K];
    set_element(&w->plain.codes, row, col, (float)code);
    ref_code_values(w, row, values);
    return values[col] * ref_scale(w, row, col) * ref_row_scale(w, row);
}

static void check_scheme(const char *scheme, int codes) {
    fixture *f = place(new_fixture(format_of(scheme, N, K), 1, NMM_F32, NMM_F32));
    nmm_rounding given = random_rounding();
    for (int n = 0; n < N; n++) {
        for (int j = 0; j < B; j++) {
            int col = j * 37 % K;
            float between = (value_under(&f->w, n, col, (n + j) % codes) * 2 +
                             value_under(&f->w, n, col, n * j % codes)) /
                            3;
            set_element(&given.targets, n, j, between);
            set_element(&given.errors, n, j, between);
        }
    }
    nmm_rounding r = placed(given);
    assert_ok(nmm_round_columns(under_test.device, &f->weight, &r, NULL));
    nmm_array found = on_host(r.codes), errors = on_host(r.errors);
    for (int n = 0; n < N; n++) {
        for (int j = 0; j < B; j++) {
            int col = j * 37 % K;
            float start = get_element(&given.targets, n, j), target = start, nearest = INFINITY;
            float size = fabsf(start);
            for (int i = 0; i < j; i++) {
                float moved = get_element(&errors, n, i) * get_element(&given.feedback, i, j);
                target += moved;
                size += fabsf(moved);
            }
            for (int code = 0; code < codes; code++)
                nearest = fminf(nearest, fabsf(target - value_under(&f->w, n, col, code)));
            float value = value_under(&f->w, n, col, (int)get_element(&found, n, j));
            float slack = 1e-5F * (size + fabsf(value));
            assert_true(fabsf(target - value) <= nearest + slack);
            assert_true(fabsf(get_element(&errors, n, j) - (start - value)) <= slack);
        }
    }
}

TEST(each_code_is_nearest_to_its_moved_target) {
    check_scheme("w4a8", 16);
    check_scheme("w3a16-g32-zp", 8);
    check_scheme("nf4-g64", 16);
    check_scheme("lut2-g32", 4);
    check_scheme("mxfp4", 16);
    check_scheme("nvfp4", 16);
}

#define assert_change_refused(change, operand, rule)                                               \
    do {                                                                                           \
        nmm_rounding r = good;                                                                     \
        (change);                                                                                  \
        assert_refused(nmm_round_columns(under_test.device, &f->weight, &r, NULL), operand, rule); \
    } while (0)

TEST(a_wrong_operand_is_refused_by_name) {
    fixture *f = place(new_fixture(format_of("w4a8", N, K), 1, NMM_F32, NMM_F32));
    nmm_rounding good = placed(random_rounding());
    good.codes = poisoned(NMM_U8, N, B);
    assert_change_refused(r.targets.cols = K + 1, "targets", "from 1 to K");
    assert_change_refused(r.columns.cols--, "columns", "it must be");
    assert_change_refused(r.feedback.dtype = NMM_F16, "feedback", "it must be fp32");
    assert_change_refused(r.errors.rows--, "errors", "it must be [70, 100]");
    assert_change_refused(r.errors = r.targets, "errors", "targets");
    assert_change_refused((r.feedback.row_stride = 1, r.feedback.col_stride = B), "feedback",
                          "adjacent");
    assert_untouched(good.codes);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(each_code_is_nearest_to_its_moved_target),
                                       RUN(a_wrong_operand_is_refused_by_name)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
