/* Reading trees and choosing by them, and the trees that the library ships. */
#include "shell.h"

#include "core/check.h"
#include "format/format.h"
#include "plan/context.h"
#include "tune/choose.h"
#include "tune/forest.h"

#define DEVICE "nibblemm-tree 1\ndevice A card\narch sm_80\nprocessors 100\nflags 0\nschemes w4a8\n"
#define HEADING DEVICE "terms waves fixed\n"
#define FIXED(us) " 0 " #us "\n"
#define PER_WAVE(us) " " #us " 0\n"
#define ENTRIES "kept small 1 1" FIXED(9) "kept large 1 1" FIXED(6) "spare odd 1 1" FIXED(5.5)

static const char example[] = HEADING ENTRIES
    "if m <= 16 # a comment\r\n"
    "  pick small" FIXED(1) "else\n"
                            "  pick small" PER_WAVE(2) "  pick large" PER_WAVE(3) "end";

static tree *parsed(const char *text) {
    tree *t = temporary(1, sizeof *t);
    assert_ok(parse_tree("text", text, strlen(text), t));
    return t;
}

enum { UNKNOWN, ODD, LARGE, SMALL };
static config configs[] = {{"unknown", 64, 64, 128, 1, true, 0},
                           {"odd", 64, 64, 128, 1, true, 0},
                           {"large", 64, 128, 128, 1, true, 0},
                           {"small", 64, 64, 128, 1, true, 0}};

static int chosen(const tree *t, double m, double n, double sms) {
    return tree_choose(t, (extent){m, n, 4096, sms}, configs, COUNT_OF(configs));
}

TEST(a_leaf_counts_waves_on_the_card_at_hand) {
    const tree *t = parsed(example);
    assert_int_equal(chosen(t, 64, 6400, 100), SMALL);
    assert_int_equal(chosen(t, 64, 6401, 100), LARGE);
    assert_int_equal(chosen(t, 64, 6401, 101), SMALL);
    assert_int_equal(chosen(t, 16, 6401, 100), SMALL);
}

TEST(where_a_leaf_does_not_fit_the_kept_have_a_lead) {
    const tree *t = parsed(example);
    for (int i = SMALL; i > UNKNOWN; i--) {
        assert_int_equal(chosen(t, 1, 64, 100), i);
        configs[i].suits_m = false;
    }
    assert_int_equal(chosen(t, 1, 64, 100), -1);
    for (int i = 0; i < COUNT_OF(configs); i++) configs[i].suits_m = true;
    t = parsed(HEADING
               "kept small 1 1" FIXED(9) "spare odd 1 1" FIXED(7) "pick small" FIXED(9) "end");
    assert_int_equal(chosen(t, 1, 64, 100), ODD);
}

TEST(a_bad_tree_is_refused_by_its_line) {
    const char *const bad[][2] = {
        {"", "must follow"},
        {"nibblemm-tree 2\n", "line 1: the tree is of version 2"},
        {"nibblemm-tree 1\ndevice\narch a\nprocessors 0\n", "line 4"},
        {"nibblemm-tree 1\ndevice\narch a\nprocessors 1\nflags 0\nschemes w5\n", "w5"},
        {DEVICE "end\n", "\"terms\" must"},
        {DEVICE "terms fixed height\n", "\"height\" is no term"},
        {DEVICE "terms fixed fixed\n", "twice"},
        {HEADING "end\n", "a config must follow"},
        {HEADING "kept a 1 1 1\n", "line 8"},
        {HEADING "kept a 1 1" FIXED(nan), "nan"},
        {HEADING "kept a 1 1" FIXED(-1), "-1"},
        {HEADING "kept a 1 1 1" FIXED(1), "follows the line's last value"},
        {HEADING ENTRIES "pick other" FIXED(1), "no line above names \"other\""},
        {HEADING ENTRIES "if depth <= 1\n", "no feature"},
        {HEADING ENTRIES "if m > 1\n", "\"<=\""},
        {HEADING ENTRIES "if m <= 1\npick odd" FIXED(1) "end\n", "\"else\""},
        {HEADING ENTRIES "pick odd" FIXED(1) "end\nend\n", "follows the end"}};
    tree *t = temporary(1, sizeof *t);
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_refused(parse_tree("text", bad[i][0], strlen(bad[i][0]), t), "text", bad[i][1]);
    for (size_t bytes = 0; bytes < strlen(example); bytes++)
        assert_refused(parse_tree("text", example, bytes, t), "text", "");
}

static void assert_too_many(const char *line, int count, const char *words) {
    char *text = temporary(sizeof example + strlen(line) * (size_t)count, 1);
    char *end = stpcpy(text, HEADING ENTRIES);
    for (int i = 0; i < count; i++) end = stpcpy(end, line);
    assert_refused(parse_tree("text", text, strlen(text), temporary(1, sizeof(tree))), "text",
                   words);
}

TEST(a_tree_has_limits) {
    assert_too_many("if m <= 1\n", MAX_TREE_DEPTH + 1, "deep");
    assert_too_many("pick odd" FIXED(1), MAX_PICKS + 1, "picks");
    assert_too_many("spare more 1 1" FIXED(1), MAX_CONFIGS, "configs");
    assert_too_many("#", MAX_TREE_LINE, "bytes long");
}

TEST(shipped_trees_are_whole_and_small) {
    int count = 0;
    for (; shipped_trees[count]; count++) {
        const tree *t = parsed(shipped_trees[count]);
        int kept = 0;
        for (int i = 0; i < t->entry_count; i++) kept += t->entries[i].kept;
        assert_in_range(kept, 1, 40);
    }
    assert_true(count > 0);
}

static choice choice_for(nmm_context *card, const char *scheme, shape size) {
    nmm_problem wanted = {format_of(scheme, size.n, size.k), NMM_BF16, NMM_BF16, .max_m = size.m};
    problem p;
    choice c;
    assert_ok(check_problem(&wanted, &default_plan_options, &p));
    assert_ok(choose_config(card, &p, &default_plan_options, &c));
    return c;
}

TEST(each_card_and_scheme_gets_the_nearest_tree_of_its_path) {
    const char *const cards[][2] = {{"sm_90a", "sm_90a"},
                                    {"sm_80", "sm_80"},
                                    {"sm_86", "sm_80"},
                                    {"sm_89", "sm_80"},
                                    {"sm_120", "sm_80"}};
    const char *const schemes[][2] = {{"w4a8", "w4a8"},
                                      {"w4a4", "w4a8"},
                                      {"w3a16-g32-zp", "w3a16"},
                                      {"lut4-g256", "nf4"},
                                      {"fp8-b128", "fp8-b128"}};
    for (int i = 0; i < COUNT_OF(cards); i++) {
        nmm_context *card;
        assert_ok(create_offline_context(
            &(nmm_context_options){.arch = cards[i][0], .cache_dir = ""}, &card));
        for (int j = 0; j < COUNT_OF(schemes); j++) {
            for (int64_t m = 1; m < 100000; m *= 5) {
                choice c = choice_for(card, schemes[j][0], (shape){m, 3072, 2048});
                assert_true(c.config.suits_m);
                assert_has(c.reason, cards[i][1]);
                assert_has(c.reason, "fitted on NVIDIA H100");
                if (!i) assert_has(c.reason, schemes[j][1]);
            }
        }
        nmm_context_destroy(card);
    }
}

TEST(on_hopper_sparse_schemes_have_trees_of_their_own) {
    const char *const schemes[] = {"w4a8-s24", "w8a8-s24", "fp8-s24", "w4a16-g128-s24"};
    nmm_context *card;
    assert_ok(
        create_offline_context(&(nmm_context_options){.arch = "sm_90a", .cache_dir = ""}, &card));
    for (int i = 0; i < COUNT_OF(schemes); i++)
        assert_has(choice_for(card, schemes[i], (shape){256, 4096, 4096}).reason, schemes[i]);
    nmm_context_destroy(card);
}

TEST(each_instruction_set_gets_its_own_tree_or_else_that_of_avx2) {
    const char *const sets[][2] = {{"generic", "the w4a8 tree for avx2"},
                                   {"neon", "the w4a8 tree for avx2"},
                                   {"avx2", "the w4a8 tree for avx2"},
                                   {"avx512", "the w4a8 tree for avx512"}};
    for (int i = 0; i < COUNT_OF(sets); i++) {
        nmm_context *cpu;
        nmm_status status =
            nmm_context_create(&(nmm_context_options){"cpu", .arch = sets[i][0]}, &cpu);
        if (status == NMM_UNAVAILABLE) continue;
        assert_ok(status);
        assert_has(choice_for(cpu, "w4a8", (shape){1, 64, 64}).reason, sets[i][1]);
        nmm_context_destroy(cpu);
    }
}

static double estimate_for(nmm_context *card, const char *scheme, int64_t m) {
    nmm_problem wanted = {format_of(scheme, 8192, 8192), NMM_BF16, NMM_BF16, .max_m = m};
    double microseconds = 0;
    assert_ok(nmm_estimate_time(card, &wanted, &microseconds));
    return microseconds;
}

TEST(estimates_follow_the_bytes_at_small_m_and_the_tensor_cores_at_large) {
    nmm_context *card;
    assert_ok(
        create_offline_context(&(nmm_context_options){.arch = "sm_90a", .cache_dir = ""}, &card));
    assert_true(estimate_for(card, "w8a8", 1) > 1.4 * estimate_for(card, "w4a16-g128", 1));
    assert_true(estimate_for(card, "w4a16-g128", 4096) > 1.4 * estimate_for(card, "w8a8", 4096));
    assert_refused(nmm_estimate_time(card, &(nmm_problem){0}, NULL), "microseconds", "NULL");
    nmm_context_destroy(card);
}

TEST(a_cpus_thread_count_changes_no_choice) {
    nmm_context *few, *many;
    assert_ok(nmm_context_create(&(nmm_context_options){"cpu", .threads = 1}, &few));
    assert_ok(nmm_context_create(&(nmm_context_options){"cpu", .threads = 96}, &many));
    for (int64_t m = 1; m <= 256; m *= 2) {
        for (int64_t n = 32; n <= 32768; n *= 4) {
            choice a = choice_for(few, "nf4-g64", (shape){m, n, 2048});
            choice b = choice_for(many, "nf4-g64", (shape){m, n, 2048});
            assert_string_equal(a.config.name, b.config.name);
        }
    }
    nmm_context_destroy(few);
    nmm_context_destroy(many);
}

TEST(buckets_waste_at_most_a_quarter_from_64_on) {
    for (int64_t m = 1; m < 10000; m++) {
        assert_in_range(m_bucket(m), m, m < 64 ? 2 * m : m + m / 4);
        assert_int_equal(m_bucket(m_bucket(m)), m_bucket(m));
    }
    assert_int_equal(m_bucket(MAX_M - 1), MAX_M);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        RUN(a_leaf_counts_waves_on_the_card_at_hand),
        RUN(where_a_leaf_does_not_fit_the_kept_have_a_lead),
        RUN(a_bad_tree_is_refused_by_its_line),
        RUN(a_tree_has_limits),
        RUN(shipped_trees_are_whole_and_small),
        RUN(each_card_and_scheme_gets_the_nearest_tree_of_its_path),
        RUN(on_hopper_sparse_schemes_have_trees_of_their_own),
        RUN(each_instruction_set_gets_its_own_tree_or_else_that_of_avx2),
        RUN(estimates_follow_the_bytes_at_small_m_and_the_tensor_cores_at_large),
        RUN(a_cpus_thread_count_changes_no_choice),
        RUN(buckets_waste_at_most_a_quarter_from_64_on)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
