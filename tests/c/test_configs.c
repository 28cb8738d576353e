/* The tester, over the same cover as `nibblemm check`, for each kind of code that the device runs.
 */
#include "harness.h"

static void check_arch(const char *arch) {
    nmm_device_info own;
    assert_ok(nmm_context_describe(under_test.device, &own));
    suite run = {.log = stderr};
    nmm_status status =
        nmm_context_create(&(nmm_context_options){.device = own.device, .arch = arch}, &run.device);
    if (status == NMM_UNAVAILABLE || (status && strstr(nmm_last_error(), "cannot run sm_1")))
        skip();
    assert_ok(status);
    /* A CPU's instruction sets share the source of their kernels, so its lesser ones get a third.
     */
    bool is_lesser = arch && !is_gpu(run.device) && strcmp(arch, own.arch) != 0;
    cover_options options = {.shards = is_lesser ? 3 * THINNING : THINNING};
    assert_ok(plan_cover(run.device, &options, &run.trials));
    assert_ok(run_suite(&run));
    nmm_context_destroy(run.device);
    assert_true(run.total.cases > run.trials.count);
    assert_int_equal(run.total.failures, 0);
}

TEST(generic) { check_arch("generic"); }
TEST(avx2) { check_arch("avx2"); }
TEST(avx512) { check_arch("avx512"); }
TEST(neon) { check_arch("neon"); }
TEST(the_gpus_own_code) { check_arch(NULL); }
TEST(ampere_code) { check_arch("sm_80"); }
TEST(blackwell_code) { check_arch("sm_120"); }

int main(int argc, char **argv) {
    const struct CMUnitTest cpu[] = {RUN(generic), RUN(avx2), RUN(avx512), RUN(neon)};
    const struct CMUnitTest gpu[] = {RUN(the_gpus_own_code), RUN(ampere_code), RUN(blackwell_code)};
    open_test_device(argc, argv);
    if (is_gpu(under_test.device)) return finish_tests(cmocka_run_group_tests(gpu, NULL, NULL));
    return finish_tests(cmocka_run_group_tests(cpu, NULL, NULL));
}
