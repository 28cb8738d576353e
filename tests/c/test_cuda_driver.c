/* How the library uses the driver, by the stand-in: contexts, captures, and the limits of launches.
 */
#include "harness.h"

#include "core/check.h"
#include "core/parallel.h"
#include "cuda/gpu.h"
#include "format/format.h"
#include "stand_in/stand_in.h"

static nmm_context *open_gpu(const char *name) {
    nmm_context *context;
    assert_ok(nmm_context_create(&(nmm_context_options){name, .cache_dir = ""}, &context));
    return context;
}

static fixture *product(int64_t m) {
    return place(new_fixture(format_of("w4a8", 72, 200), m, NMM_BF16, NMM_BF16));
}

static void *current_context(void) {
    void *current;
    assert_int_equal(driver.current_context(&current), 0);
    return current;
}

TEST(work_goes_to_its_own_gpu_and_the_current_one_stays) {
    nmm_context *other = open_gpu("cuda:0"), *current;
    visit v;
    assert_ok(enter_gpu(gpu_of(other), &v));
    fixture *f = product(3);
    assert_ok(nmm_linear(under_test.device, &f->call, NULL));
    assert_int_equal(stand_in.launch_device, 1);
    assert_refused(nmm_linear(other, &f->call, NULL), "weight", "on cuda:1; it must be on cuda:0");
    f->call.bias = f->p.by_role[NMM_BIAS];
    assert_refused(nmm_linear(under_test.device, &f->call, NULL), "bias", "is not GPU memory");
    assert_ptr_equal(current_context(), gpu_of(other)->cuda_context);
    assert_ok(leave_gpu(&v, NMM_OK));
    nmm_context_destroy(other);

    assert_ok(enter_gpu(gpu_of(under_test.device), &v));
    current = open_gpu("cuda");
    assert_int_equal(gpu_of(current)->index, 1);
    nmm_context_destroy(current);
    assert_ok(leave_gpu(&v, NMM_OK));
    assert_null(current_context());
    assert_fails(nmm_context_create(&(nmm_context_options){.device = "cuda:2"}, &other),
                 NMM_UNAVAILABLE, "the driver sees 2 GPUs");
}

enum { CALLERS = 8 };

typedef struct callers {
    nmm_context *context;
    fixture *fixtures[CALLERS];
    atomic_int failures;
} callers;

static void call_from_a_new_thread(void *argument, int64_t item, int worker) {
    callers *c = argument;
    void *current;
    for (int i = 0; i < CALLERS; i++)
        c->failures += nmm_linear(c->context, &c->fixtures[(item + i) % CALLERS]->call, NULL) != 0;
    c->failures += driver.current_context(&current) || current;
    (void)worker;
}

TEST(new_threads_compile_and_launch_side_by_side) {
    callers c = {.context = open_gpu("cuda:1")};
    for (int i = 0; i < CALLERS; i++) c.fixtures[i] = product((int64_t)1 << i);
    parallel_run(under_test.host, CALLERS, CALLERS, call_from_a_new_thread, &c);
    nmm_context_destroy(c.context);
    assert_int_equal(c.failures, 0);
}

TEST(no_rows_is_no_launch) {
    fixture *f = product(1);
    f->call.x.rows = f->call.y.rows = 0;
    int before = stand_in.launches + stand_in.compilations;
    assert_ok(nmm_linear(under_test.device, &f->call, NULL));
    assert_int_equal(stand_in.launches + stand_in.compilations, before);
}

static int launches_of(nmm_context *context, int64_t k, int64_t shift) {
    fixture *f = place(new_fixture(format_of("w4a16", 64, k), 9, NMM_F16, NMM_F16));
    f->call.x.data = (uint8_t *)f->call.x.data + shift;
    f->call.x.rows = f->call.y.rows = 8;
    int before = stand_in.launches;
    assert_ok(
        nmm_linear(context, &f->call, &(nmm_plan_options){.config = "wgmma-m8-n64-g1x3-c1-k1"}));
    return stand_in.launches - before;
}

static nmm_context *open_with_cache(bool never_compile) {
    nmm_context *context;
    nmm_context_options options = {"cuda:1", .cache_dir = test_folder(),
                                   .never_compile = never_compile};
    assert_ok(nmm_context_create(&options, &context));
    return context;
}

TEST(a_small_product_needs_no_pass_for_rows_on_multiples_of_four_elements) {
    int sm = stand_in.sm[1];
    stand_in.sm[1] = 90;
    nmm_context *hopper = open_with_cache(false), *with_bundle = open_with_cache(true);
    assert_int_equal(launches_of(hopper, 1024, 0), 1);
    assert_int_equal(launches_of(hopper, 1026, 0), 2);
    assert_int_equal(launches_of(with_bundle, 1028, 0), 2); /* the cache lacks that kernel */
    assert_int_equal(launches_of(hopper, 1028, 0), 1);
    assert_int_equal(launches_of(hopper, 1028, 4), 2);
    assert_int_equal(launches_of(hopper, 32772, 0), 2);
    nmm_context_destroy(with_bundle);
    nmm_context_destroy(hopper);
    stand_in.sm[1] = sm;
}

TEST(a_capture_allows_a_first_product_and_explains_a_call_that_waits) {
    fixture *f = product(3);
    nmm_array dense = on_device(new_array(NMM_F32, 72, 200));
    void *stream = f->call.stream = f, *graph;
    assert_int_equal(driver.begin_capture(stream, 0), 0);
    nmm_context *context = open_gpu("cuda:1");
    assert_ok(nmm_linear(context, &f->call, NULL));
    assert_fails(nmm_quantize(context, &dense, NULL, &f->weight, stream), NMM_DEVICE_FAILED,
                 "make it before the graph's capture");
    assert_int_equal(driver.end_capture(stream, &graph), 0);
    nmm_context_destroy(context);
    int mode = 0;
    driver.exchange_capture_mode(&mode);
    assert_int_equal(mode, 0);
}

/* No kernel runs, so operands need only addresses that lie apart. */
static void launch_each_config(nmm_context *context, const char *scheme, shape size) {
    nmm_problem wanted = {format_of(scheme, size.n, size.k), NMM_F16, NMM_F16, size.m, size.m, {0}};
    const size_t apart = (size_t)1 << 44;
    uint8_t *memory = (uint8_t *)apart; // NOLINT(performance-no-int-to-ptr): never read
    nmm_weight weight = {.format = wanted.format, .data = memory, .bytes = apart};
    nmm_call call = {.weight = &weight,
                     .x = {memory + apart, NMM_F16, .rows = size.m, .cols = size.k},
                     .y = {memory + 2 * apart, NMM_F16, .rows = size.m, .cols = size.n},
                     .workspace = memory + 3 * apart,
                     .workspace_bytes = apart};
    config_list *list = temporary(1, sizeof *list);
    assert_ok(list_every_config(context, &wanted, NMM_OVERLAP, list));
    assert_true(list->count > 0);
    for (int i = 0; i < list->count; i++) {
        nmm_plan_options options = {.config = list->items[i].name, .flags = NMM_OVERLAP};
        nmm_plan *plan;
        assert_ok(nmm_plan_create(context, &wanted, &options, &plan));
        assert_ok(nmm_plan_run(plan, &call));
        nmm_plan_destroy(plan);
    }
}

static nmm_status any_memory(nmm_context *context, const char *name, const void *data) {
    (void)context;
    (void)name;
    (void)data;
    return NMM_OK;
}

TEST(launches_keep_to_the_drivers_limits_up_to_ours) {
    const int cards[] = {80, 86, 90, 100, 120};
    const char *const schemes[] = {"w4a8-g32", "fp8-b128", "lut4x2"};
    const shape sizes[] = {{1, 1, 1},
                           {70000, 257, 136},
                           {MAX_M, MAX_OUTPUTS / MAX_M, 1},
                           {MAX_OUTPUTS / MAX_DIMENSION, MAX_DIMENSION, 128},
                           {3, 72, MAX_DIMENSION}};
    backend trusting = cuda_backend;
    trusting.check_memory = any_memory;
    for (int card = 0; card < COUNT_OF(cards); card++) {
        stand_in.sm[0] = cards[card];
        nmm_context *context = open_gpu("cuda:0");
        context->backend = &trusting;
        for (int i = 0; i < COUNT_OF(schemes); i++)
            for (int j = 0; j < COUNT_OF(sizes); j++)
                launch_each_config(context, schemes[i], sizes[j]);
        nmm_context_destroy(context);
    }
}

static nmm_status open_forced(int sm, const char *arch, nmm_context **context) {
    stand_in.sm[1] = sm;
    return nmm_context_create(&(nmm_context_options){"cuda:1", arch, .cache_dir = ""}, context);
}

/* The same sources, with cp.async as the loader, and launches that overlap. */
static void assert_runs_as_on(nmm_context *hopper, nmm_context *blackwell) {
    fixture *f = product(3);
    nmm_problem wanted = problem_of(f);
    problem p;
    assert_ok(check_problem(&wanted, &(nmm_plan_options){.flags = NMM_OVERLAP}, &p));
    config_list *lists = temporary(2, sizeof *lists);
    assert_ok(list_every_config(hopper, &wanted, NMM_OVERLAP, &lists[0]));
    assert_ok(list_every_config(blackwell, &wanted, NMM_OVERLAP, &lists[1]));
    assert_true(lists[0].count > 0 && lists[0].count == lists[1].count);
    for (int i = 0; i < lists[0].count; i++) {
        char recipes[2][RECIPE_BYTES];
        cuda_backend.write_recipe(hopper, &p, &lists[0].items[i], recipes[0]);
        cuda_backend.write_recipe(blackwell, &p, &lists[1].items[i], recipes[1]);
        assert_string_equal(recipes[0], recipes[1]);
        assert_non_null(strstr(recipes[0], "load_async.cuh"));
        stand_in.launches = stand_in.overlapped_launches = 0;
        nmm_plan_options options = {.config = lists[0].items[i].name, .flags = NMM_OVERLAP};
        assert_ok(nmm_linear(hopper, &f->call, &options));
        assert_true(stand_in.launches > 0 && stand_in.overlapped_launches == stand_in.launches);
    }
}

TEST(hopper_runs_blackwells_code_and_older_cards_do_not) {
    int sm = stand_in.sm[1];
    nmm_context *hopper, *blackwell;
    assert_refused(open_forced(89, "sm_100", &hopper), "arch", "cannot run sm_100 code");
    assert_refused(open_forced(100, "sm_90a", &hopper), "arch", "cannot run sm_90a code");
    for (int card = 100; card <= 120; card += 20) {
        assert_ok(open_forced(card, NULL, &blackwell));
        assert_ok(open_forced(90, card == 100 ? "sm_100" : "sm_120", &hopper));
        assert_runs_as_on(hopper, blackwell);
        nmm_context_destroy(hopper);
        nmm_context_destroy(blackwell);
    }
    stand_in.sm[1] = sm;
}

TEST(a_gpu_without_pools_still_lends_a_workspace) {
    fixture *f = product(3);
    int held = stand_in.held;
    stand_in.lacks_pools = true;
    nmm_context *context = open_gpu("cuda:1");
    stand_in.lacks_pools = false;
    assert_ok(nmm_linear(context, &f->call, NULL));
    nmm_context_destroy(context);
    assert_int_equal(stand_in.held, held);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(work_goes_to_its_own_gpu_and_the_current_one_stays),
        RUN(new_threads_compile_and_launch_side_by_side),
        RUN(no_rows_is_no_launch),
        RUN(a_small_product_needs_no_pass_for_rows_on_multiples_of_four_elements),
        RUN(a_capture_allows_a_first_product_and_explains_a_call_that_waits),
        RUN(launches_keep_to_the_drivers_limits_up_to_ours),
        RUN(hopper_runs_blackwells_code_and_older_cards_do_not),
        RUN(a_gpu_without_pools_still_lends_a_workspace)};
    open_test_device(2, (char *[]){"", "cuda:1"});
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL)) || stand_in.held;
}
