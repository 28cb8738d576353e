/* Schemes, dtypes, flags, configs, shapes and strides, all drawn at random, against the reference.
 */
#include "harness.h"

#include "format/format.h"

enum { PRODUCTS = 24, WEIGHTS = 2, SHAPES = 4 };

static nmm_dtype any_float(generator *g) { return (nmm_dtype)(NMM_F32 + random_below(g, 3)); }

/* Small sizes are as likely as large ones. */
static int64_t any_size(generator *g, int most_bits) {
    return 1 + random_below(g, (int64_t)2 << random_below(g, most_bits));
}

static nmm_format any_format(generator *g) {
    int families = 0;
    while (family_of((nmm_family)(families + 1))) families++;
    nmm_format format = {.n = 4096, .k = 4096, .scale_dtype = any_float(g)};
    format.family = (nmm_family)(1 + random_below(g, families));
    const family *f = family_of(format.family);
    if (f->byte_scales) format.scale_dtype = NMM_U8;
    if (f->takes_groups && random_below(g, 5)) format.group = 32 << random_below(g, 4);
    format.has_zeros = f->takes_zeros && random_below(g, 2);
    if (!random_below(g, 4)) format.hadamard = 2 << random_below(g, 9);
    return format;
}

static trial any_trial(generator *g, bool is_product) {
    nmm_problem wanted = {.format = any_format(g), .max_m = 1};
    char *scheme = temporary(NMM_NAME_BYTES, 1);
    format_name(&wanted.format, scheme);
    trial t = {.scheme = scheme, .scale_dtype = wanted.format.scale_dtype, .seed = random_bits(g)};
    if (!is_product) return t;
    nmm_dtype codes = family_of(wanted.format.family)->x_codes;
    t.x_dtype = wanted.x_dtype = codes && random_below(g, 2) ? codes : any_float(g);
    t.y_dtype = wanted.y_dtype = any_float(g);
    if (random_below(g, 2)) t.flags |= NMM_OVERLAP;
    if (codes == NMM_E4M3 && random_below(g, 2)) t.flags |= NMM_FAST_ACCUMULATION;
    config_list *list = temporary(1, sizeof *list);
    assert_ok(list_every_config(under_test.device, &wanted, t.flags, list));
    t.config = list->items[random_below(g, list->count)];
    return t;
}

TEST(any_call_gives_the_references_result) {
    /* On a GPU, each trial compiles kernels of its own. */
    uint64_t seeds = is_gpu(under_test.device) ? 3 : 28 / THINNING;
    for (uint64_t seed = 0; seed < seeds; seed++) {
        generator g = {seed};
        trial trials[PRODUCTS + WEIGHTS];
        shape shapes[SHAPES] = {{0}};
        for (int i = 0; i < COUNT_OF(trials); i++) trials[i] = any_trial(&g, i < PRODUCTS);
        for (int i = 0; i < SHAPES; i++) {
            shapes[i].m = any_size(&g, 8);
            shapes[i].n = any_size(&g, 9);
            shapes[i].k = any_size(&g, 11);
        }
        suite run = {.device = under_test.device,
                     .trials = {trials, COUNT_OF(trials)},
                     .shapes = shapes,
                     .shape_count = SHAPES,
                     .log = stderr};
        assert_ok(run_suite(&run));
        assert_int_equal(run.total.failures, 0);
        assert_int_equal(run.total.cases, PRODUCTS * 2 * SHAPES + WEIGHTS * WEIGHT_CASES);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(any_call_gives_the_references_result)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
