/* On-demand tuning, on a real device whose clock is scripted: each config takes 100 us, but for one
 * favourite. */
#include "shell.h"

#include <stdlib.h>
#include <unistd.h>

#include "core/check.h"
#include "tune/choose.h"

#include "plan/context.h"
#include "tune/winners.h"

#define M 12
#define MOST_KERNELS 4096

static struct script {
    backend table;
    const backend *real;
    const char *favourite, *idle; /* the idle config writes nothing */
    bool all_idle, capturing, out_of_memory, x_was_aligned;
    const kernel *kernels[MOST_KERNELS];
    config configs[MOST_KERNELS];
    atomic_int compiled, timings;
} script;

static _Thread_local const char *launched;

static nmm_status compile(nmm_context *context, const problem *p, const config *c, kernel **made) {
    TRY(script.real->compile(context, p, c, made));
    int at = script.compiled++ % MOST_KERNELS;
    script.configs[at] = *c;
    script.kernels[at] = *made;
    return NMM_OK;
}

static bool is(const char *name) { return name && !strcmp(launched, name); }

static nmm_status launch(nmm_context *context, const kernel *k, const operands *o) {
    int at = script.compiled - 1;
    while (script.kernels[at] != k) at--;
    launched = script.configs[at].name;
    script.x_was_aligned = view_is_aligned(&o->x);
    return script.all_idle || is(script.idle) ? NMM_OK : script.real->launch(context, k, o);
}

static nmm_status time_batches(nmm_context *context, timed_run timed, void *argument,
                               timed_batch *batches, int count) {
    script.timings++;
    for (int i = 0; i < count; i++) {
        TRY(timed(argument, i, NULL));
        batches[i].microseconds = is(script.favourite) ? 80 : 100;
    }
    return nmm_synchronize(context, NULL);
}

static bool is_capturing(nmm_context *context, void *stream) {
    (void)context, (void)stream;
    return script.capturing;
}

static nmm_status allocate(nmm_context *context, size_t bytes, void **data) {
    return script.out_of_memory ? NO_MEMORY("the test")
                                : script.real->allocate(context, bytes, data);
}

static fixture *f;
static const config_names *names;
static nmm_context *device;
static char untimed[NMM_NAME_BYTES];
static const nmm_plan_options measure = {.effort = NMM_MEASURE, .tuning_seconds = INFINITY},
                              exhaustive = {.effort = NMM_EXHAUSTIVE};

/* As a new process would. The kernels are shared with the other tests, and the winners are not. */
static void reopen(void) {
    nmm_context_destroy(device);
    assert_ok(nmm_context_create(&(nmm_context_options){under_test.device->device.device,
                                                        .cache_dir = test_folder(), .threads = 1},
                                 &device));
    device->backend = &script.table;
    device->device.cache_bytes = 1 << 16;
    script.timings = 0;
}

static void share_kernels(void) {
    char link[256], kernels[4096];
    if (!under_test.device->cache_dir) return;
    snprintf(link, sizeof link, "%s/" KERNELS_SHELF, test_folder());
    snprintf(kernels, sizeof kernels, "%s/" KERNELS_SHELF, under_test.device->cache_dir);
    char *whole = realpath(kernels, NULL);
    assert_true(!whole || symlink(whole, link) == 0);
    free(whole);
}

/* The config that nmm_linear runs. */
static const char *linear(const nmm_plan_options *options) {
    assert_ok(nmm_linear(device, &f->call, options));
    assert_right(f);
    return launched;
}

/* The favourite is the second in the ranking, so that any effort finds it. */
static int set_up(void **state) {
    begin_test(state);
    memset(&script, 0, sizeof script);
    script.table = *(script.real = under_test.device->backend);
    script.table.compile = compile;
    script.table.launch = launch;
    script.table.time_batches = time_batches;
    script.table.is_capturing = is_capturing;
    script.table.allocate = allocate;
    f = place(new_fixture(format_of("w4a8", 200, 1024), M, NMM_F16, NMM_F16));
    names = ready_configs(f);
    share_kernels();
    reopen();
    nmm_problem wanted = problem_of(f);
    problem p;
    config_list *ranked = temporary(1, sizeof *ranked);
    assert_ok(check_problem(&wanted, &measure, &p));
    rank_configs(device, &p, ranked);
    memcpy(untimed, ranked->items[0].name, sizeof untimed);
    script.favourite = ranked->items[1].name;
    return 0;
}

static int tear_down(void **state) {
    nmm_context_destroy(device);
    device = NULL;
    unsetenv("NIBBLEMM_TUNE");
    unsetenv("NIBBLEMM_TUNE_SECONDS");
    return end_test(state);
}

static nmm_plan_info tune(const nmm_plan_options *options) {
    nmm_problem wanted = problem_of(f);
    nmm_plan_info info;
    assert_ok(nmm_tune(device, &wanted, options ? options : &measure, NULL, &info));
    return info;
}

TEST(a_winner_replaces_the_plan_in_use) {
    assert_string_equal(linear(NULL), untimed);
    assert_int_equal(script.timings, 0);
    assert_string_equal(tune(NULL).config, script.favourite);
    assert_string_equal(linear(NULL), script.favourite);
    assert_string_equal(linear(&(nmm_plan_options){.config = untimed, .effort = NMM_MEASURE}),
                        untimed);
}

TEST(a_bucket_is_measured_once_for_all_processes) {
    assert_string_equal(linear(&measure), script.favourite);
    reopen();
    assert_string_equal(linear(NULL), script.favourite);
    f = place(new_fixture(f->w.format, M + 3, NMM_F16, NMM_F16));
    assert_string_equal(linear(&measure), script.favourite);
    assert_has(tune(NULL).reason, "measured at M=12");
    assert_int_equal(script.timings, 0);
}

static bool has_winner(nmm_problem wanted, uint32_t flags) {
    problem p;
    winner w;
    assert_ok(check_problem(&wanted, &(nmm_plan_options){.flags = flags}, &p));
    return find_winner(device, &p, &w);
}

TEST(a_winner_serves_only_its_problem_device_and_kernels) {
    tune(NULL);
    reopen();
    nmm_problem same = problem_of(f), others[] = {same, same, same, same, same, same};
    others[0].max_m = 17;
    others[1].format.n++;
    others[2].format.k++;
    others[3].format.group = 128;
    others[4].x_dtype = NMM_BF16;
    others[5].y_dtype = NMM_F32;
    for (int i = 0; i < COUNT_OF(others); i++) assert_false(has_winner(others[i], 0));
    assert_false(has_winner(same, NMM_OVERLAP));
    assert_true(has_winner(same, NMM_ALIGNED_X));
    device->device.model[0]++;
    assert_false(has_winner(same, 0));
    device->device.model[0]--;
    script.table.digest = "other kernels";
    assert_false(has_winner(same, 0));
}

TEST(configs_are_timed_on_dense_rows_of_x) {
    for (int k = 1024; k < 1030; k += 5)
        for (int m = 1; m <= M; m += M - 1) {
            f = place(new_fixture(format_of("w4a16", 200, k), m, NMM_F16, NMM_F16));
            tune(NULL);
            assert_int_equal(script.x_was_aligned, m == 1 || k == 1024);
        }
}

TEST(a_wrong_config_never_wins) {
    script.idle = script.favourite;
    assert_string_not_equal(linear(&exhaustive), script.favourite);
    script.all_idle = true;
    nmm_plan_options other_problem = {.effort = NMM_MEASURE, .flags = NMM_OVERLAP};
    assert_fails(nmm_linear(device, &f->call, &other_problem), NMM_DEVICE_FAILED,
                 "no config works");
}

TEST(a_capture_gets_the_tree_and_a_later_call_measures) {
    script.capturing = true;
    assert_string_equal(linear(&measure), untimed);
    assert_int_equal(script.timings, 0);
    nmm_problem wanted = problem_of(f);
    assert_refused(nmm_tune(device, &wanted, NULL, NULL, &(nmm_plan_info){0}), "stream",
                   "captured");
    script.capturing = false;
    assert_string_equal(linear(&measure), script.favourite);
}

TEST(a_lack_of_memory_fails_only_an_explicit_request) {
    script.out_of_memory = true;
    assert_string_equal(linear(&measure), untimed);
    nmm_problem wanted = problem_of(f);
    assert_fails(nmm_tune(device, &wanted, NULL, NULL, &(nmm_plan_info){0}), NMM_OUT_OF_MEMORY, "");
}

TEST(a_search_that_ran_out_of_time_yields_to_a_longer_one) {
    nmm_plan_options hurried = {.tuning_seconds = 1e-9};
    nmm_plan_info info = tune(&hurried);
    assert_string_equal(info.config, untimed);
    assert_has(info.reason, "the fastest of 1 ");
    assert_has(info.reason, "time ran out");
    reopen();
    tune(&hurried);
    assert_int_equal(script.timings, 0);
    assert_string_equal(tune(&(nmm_plan_options){.tuning_seconds = INFINITY}).config,
                        script.favourite);
    script.favourite = names->items[names->count - 1];
    assert_string_equal(tune(&exhaustive).config, script.favourite);
}

TEST(a_plan_measures_each_bucket_of_its_range) {
    nmm_problem range = problem_of(f);
    range.min_m = 8;
    nmm_plan *plan;
    nmm_plan_info info;
    assert_ok(nmm_plan_create(device, &range, &measure, &plan));
    assert_ok(nmm_plan_describe(plan, 8, &info));
    assert_has(info.reason, "measured at M=8");
    assert_ok(nmm_plan_describe(plan, 9, &info));
    assert_has(info.reason, "measured at M=12");
    nmm_plan_destroy(plan);
}

TEST(a_workspace_sized_before_tuning_still_serves) {
    assert_ok(nmm_linear_workspace(device, &f->call, NULL, &f->call.workspace_bytes));
    f->call.workspace = poisoned(NMM_U8, 1, (int64_t)f->call.workspace_bytes + 1).data;
    for (int i = 0; i < names->count; i++) {
        nmm_problem wanted = problem_of(f);
        problem p;
        winner w = {.met = {NMM_MEASURE, INFINITY}};
        memcpy(w.config, names->items[i], sizeof w.config);
        assert_ok(check_problem(&wanted, &measure, &p));
        assert_ok(keep_winner(device, &p, &w));
        linear(NULL);
    }
}

TEST(a_faulty_cache_fails_no_call) {
    char line[512];
    tune(NULL);
    snprintf(line, sizeof line, "truncate -s -3 %s/winners/*", test_folder());
    run(0, line);
    reopen();
    assert_string_equal(linear(NULL), untimed);
    snprintf(line, sizeof line, "cd %s && rm -r winners && touch winners", test_folder());
    run(0, line);
    assert_string_equal(linear(&measure), script.favourite);
    script.timings = 0;
    tune(NULL);
    assert_int_equal(script.timings, 0);
}

static void tune_from_a_thread(void *failures, int64_t item, int worker) {
    (void)item, (void)worker;
    size_t bytes;
    *(atomic_int *)failures +=
        nmm_linear_workspace(device, &f->call, &exhaustive, &bytes) != NMM_OK;
}

TEST(threads_measure_a_problem_once) {
    atomic_int failures = 0;
    run_on_threads(under_test.device, 6, 6, tune_from_a_thread, &failures);
    assert_int_equal(failures, 0);
    assert_int_equal(device->winner_count, 1);
    assert_string_equal(linear(NULL), script.favourite);
}

TEST(the_environment_sets_the_default_effort) {
    setenv("NIBBLEMM_TUNE", "Exhaustive", 1);
    reopen();
    assert_string_equal(linear(&(nmm_plan_options){.effort = NMM_ESTIMATE}), untimed);
    assert_string_equal(linear(NULL), script.favourite);
    nmm_context *refused;
    setenv("NIBBLEMM_TUNE_SECONDS", "soon", 1);
    assert_refused(nmm_context_create(NULL, &refused), "NIBBLEMM_TUNE_SECONDS", "a number");
    setenv("NIBBLEMM_TUNE", "yes", 1);
    assert_refused(nmm_context_create(NULL, &refused), "NIBBLEMM_TUNE", "measure");
    assert_refused(nmm_linear(device, &f->call, &(nmm_plan_options){.effort = 9}), "options",
                   "effort");
    assert_refused(nmm_linear(device, &f->call, &(nmm_plan_options){.tuning_seconds = NAN}),
                   "options", "tuning_seconds");
}

TEST(each_kind_of_scheme_is_tuned_by_the_real_clock) {
    const char *const schemes[] = {"w4a4-h64", "fp8-b128", "w3a16-g64-zp", "lut4x2-g128"};
    script.table.time_batches = script.real->time_batches;
    for (int i = 0; i < COUNT_OF(schemes); i++) {
        nmm_format format = format_of(schemes[i], 130, 320);
        format.has_perm = i % 2;
        f = place(new_fixture(format, 70, NMM_BF16, NMM_BF16));
        const char *ran = linear(&measure);
        assert_string_equal(ran, tune(NULL).config);
        assert_has(tune(NULL).reason, "measured");
    }
}

/* At these Ks, a GPU's and a CPU's roundings of the table would add up past the tolerance. */
TEST(a_table_under_int8_x_is_tuned_too) {
    script.table.time_batches = script.real->time_batches;
    const int64_t ks[] = {768, 4608};
    for (int i = 0; i < COUNT_OF(ks); i++) {
        nmm_problem wanted = {format_of("nf4-g64", 320, ks[i]), NMM_I8, NMM_BF16, .max_m = 77};
        nmm_plan_options options = {.flags = NMM_QUANTIZE_X_INT8, .tuning_seconds = 0.1};
        nmm_plan_info info;
        assert_ok(nmm_tune(device, &wanted, &options, NULL, &info));
        assert_has(info.reason, "measured");
    }
}

#define SCRIPTED(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        SCRIPTED(a_winner_replaces_the_plan_in_use),
        SCRIPTED(a_bucket_is_measured_once_for_all_processes),
        SCRIPTED(a_winner_serves_only_its_problem_device_and_kernels),
        SCRIPTED(configs_are_timed_on_dense_rows_of_x),
        SCRIPTED(a_wrong_config_never_wins),
        SCRIPTED(a_capture_gets_the_tree_and_a_later_call_measures),
        SCRIPTED(a_lack_of_memory_fails_only_an_explicit_request),
        SCRIPTED(a_search_that_ran_out_of_time_yields_to_a_longer_one),
        SCRIPTED(a_plan_measures_each_bucket_of_its_range),
        SCRIPTED(a_workspace_sized_before_tuning_still_serves),
        SCRIPTED(a_faulty_cache_fails_no_call),
        SCRIPTED(threads_measure_a_problem_once),
        SCRIPTED(the_environment_sets_the_default_effort),
        SCRIPTED(each_kind_of_scheme_is_tuned_by_the_real_clock),
        SCRIPTED(a_table_under_int8_x_is_tuned_too)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
