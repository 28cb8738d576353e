/* nmm_moe, as callers give it. `nibblemm check` covers its two products in every config. */
#include "harness.h"

enum { E = 5, H = 200, WIDTH = 64, PICKS = 3 };

typedef struct mixture {
    const ref_weight *references[2];
    nmm_weight stacks[2];
    nmm_array x, ids, weights; /* on the host */
    nmm_moe_call call;
} mixture;

static void make_stack(mixture *s, int which, int64_t n, int64_t k) {
    problem p = {.format = format_of("w4a16-g32", n, k)};
    p.format.experts = E;
    ref_product product = {.weight = random_weights(&(generator){(uint64_t)which}, &p, ANY_VALUES),
                           .experts = E};
    nmm_array packed;
    assert_ok(pack_weights(&under_test, &product, &packed));
    packed = on_device(packed);
    s->references[which] = product.weight;
    s->stacks[which] = weight_at(&p.format, &packed);
}

/* Its ids repeat, and some name no expert. */
static mixture *new_mixture(int64_t m) {
    mixture *s = temporary(1, sizeof *s);
    generator g = {(uint64_t)m};
    make_stack(s, 0, 2L * WIDTH, H);
    make_stack(s, 1, H, WIDTH);
    s->x = random_floats(&g, NMM_BF16, m, H, ANY_VALUES);
    s->weights = random_floats(&g, NMM_F32, m, PICKS, ANY_VALUES);
    s->ids = new_array(NMM_I32, m, PICKS);
    static const int32_t ids[] = {0, 1, 1, 3, 4, E, -1, INT32_MIN, INT32_MAX};
    for (int64_t i = 0; i < m * PICKS; i++)
        ((int32_t *)s->ids.data)[i] = ids[random_below(&g, COUNT_OF(ids))];
    s->call = (nmm_moe_call){&s->stacks[0],           &s->stacks[1],     on_device(s->x),
                             poisoned(NMM_F32, m, H), on_device(s->ids), on_device(s->weights)};
    return s;
}

static void multiply(const ref_weight *w, const double *x, double *y) {
    float values[H];
    for (int64_t n = 0; n < w->format.n; n++) {
        ref_code_values(w, n, values);
        y[n] = 0;
        for (int64_t k = 0; k < w->format.k; k++) y[n] += x[k] * values[k] * ref_scale(w, n, k);
    }
}

static void assert_mixed(const mixture *s) {
    nmm_array y = on_host(s->call.y);
    for (int64_t m = 0; m < y.rows; m += 1 + y.rows / 50) {
        double x[H], first[2 * WIDTH], second[H], sums[H] = {0}, size = 0, error = 0;
        for (int i = 0; i < H; i++) x[i] = get_element(&s->x, m, i);
        for (int j = 0; j < PICKS; j++) {
            int32_t e = *(int32_t *)element_address(&s->ids, m, j);
            if (e < 0 || e >= E) continue;
            multiply(&s->references[0][e], x, first);
            for (int i = 0; i < WIDTH; i++) first[i] *= first[WIDTH + i] / (1 + exp(-first[i]));
            multiply(&s->references[1][e], first, second);
            for (int i = 0; i < H; i++) {
                double term = get_element(&s->weights, m, j) * second[i];
                sums[i] += term, size += term * term;
            }
        }
        for (int i = 0; i < H; i++) error += pow(get_element(&y, m, i) - sums[i], 2);
        assert_true(sqrt(error) <= 4 * unit_roundoff(NMM_BF16) * sqrt(size));
    }
}

TEST(few_picks_and_many_give_the_formula) {
    for (int64_t m = 1; m < 3000; m *= 14) {
        mixture *s = new_mixture(m);
        assert_ok(nmm_moe(under_test.device, &s->call, NULL));
        assert_mixed(s);
    }
}

TEST(it_keeps_to_the_workspace_that_it_asks_for) {
    mixture *s = new_mixture(9);
    size_t bytes;
    assert_ok(nmm_moe_workspace(under_test.device, &s->call, NULL, &bytes));
    nmm_array workspace = poisoned(NMM_U8, 1, (int64_t)bytes);
    s->call.workspace = workspace.data;
    s->call.workspace_bytes = bytes - 1;
    assert_refused(nmm_moe(under_test.device, &s->call, NULL), "workspace", "it needs");
    s->call.workspace_bytes = bytes;
    assert_ok(nmm_moe(under_test.device, &s->call, NULL));
    assert_mixed(s);
    assert_ok(check_margins(&under_test, "the workspace", &workspace));
}

#define assert_change_refused(change, operand, rule)                                               \
    do {                                                                                           \
        nmm_weight down = s->stacks[1];                                                            \
        nmm_moe_call call = s->call;                                                               \
        nmm_plan_options options = {0};                                                            \
        call.down = &down;                                                                         \
        (change);                                                                                  \
        assert_refused(nmm_moe(under_test.device, &call, &options), operand, rule);                \
        assert_untouched(s->call.y);                                                               \
    } while (0)

TEST(what_does_not_fit_is_refused_by_name) {
    mixture *s = new_mixture(4);
    assert_change_refused(call.gate_up = NULL, "gate_up", "NULL");
    assert_change_refused(down.format.experts = 0, "down", "must be a stack");
    assert_change_refused(down.format.experts--, "down", "[E, H, I]");
    assert_change_refused(down.bytes--, "down", "it needs");
    assert_change_refused(call.x.cols--, "x", "it must be [4, 200]");
    assert_change_refused(call.ids.dtype = NMM_F32, "ids", "int32");
    assert_change_refused(call.weights.cols--, "weights", "it must be [4, 3]");
    assert_change_refused(call.down_bias = call.x, "down_bias", "it must be [5, 200]");
    assert_change_refused(call.activation = NMM_GATED, "activation", "one flag");
    assert_change_refused(call.limit = -1, "limit", "above 0");
    assert_change_refused((call.activation = NMM_RELU, call.alpha = 2), "alpha", "only SiLU");
    assert_change_refused(call.y = call.x, "y", "overlaps that of x");
    assert_change_refused(options.flags = NMM_GELU, "options", "goes in the call");
    assert_change_refused(options.config = "any", "options", "two products");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(few_picks_and_many_give_the_formula),
                                       RUN(it_keeps_to_the_workspace_that_it_asks_for),
                                       RUN(what_does_not_fit_is_refused_by_name)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
