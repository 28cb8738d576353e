/* The command, run through a shell in a folder of its own. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shell.h"
#include "support/watchdog.h"

TEST(help_and_version) {
    assert_has(run(0, "nibblemm --version"), nmm_version());
    assert_has(run(0, "nibblemm --help"), "  bench ");
    assert_has(run(2, "nibblemm"), "usage:");
    assert_has(run(0, "nibblemm check --help"), "--shard I/N");
    assert_null(strstr(run(0, "nibblemm bench -h"), "--shard"));
}

TEST(info_lists_each_part) {
    const char *output = run(0, "NIBBLEMM_CACHE_DIR=kernels nibblemm info");
    const char *const parts[] = {"\ncpu ", " generic\n", "\ncuda", "\nNVRTC ",
                                 "\ncache     kernels"};
    for (int i = 0; i < COUNT_OF(parts); i++) assert_has(output, parts[i]);
}

TEST(misuse_is_explained) {
    const char *const bad[][2] = {
        {"nibblemm bnech", "no command \"bnech\""},
        {"nibblemm plan --all", "no option \"--all\""},
        {"nibblemm bench --scheme", "--scheme needs a value"},
        {"nibblemm bench --csv --overlap", "--csv needs a value"},
        {"nibblemm check --all=1", "takes no value"},
        {"nibblemm bench --scheme w4a8,w5a8", "\"w5a8\" is unknown"},
        {"nibblemm bench --shape 16x4096", "has 2 values"},
        {"nibblemm plan --dtype int8", "bf16, fp16 or fp32"},
        {"nibblemm check --shard 3/2", "I from 1 to N"},
        {"nibblemm check --timeout soon", "number of seconds"},
        {"nibblemm plan --device tpu", "cpu, cuda or cuda:N"},
        {"nibblemm bench --config fast", "\"fast\""},
        {"nibblemm check --config fast", "no config"},
        {"nibblemm plan --config best", "times nothing"},
        {"nibblemm bench --scheme w4a4-h64 --shape 1x8x96", "must divide K"},
        {"nibblemm check --scheme w8a8 --shape 1x1x131072", "could wrap"},
        {"printf '1,2,3\\n4,5\\n' | nibblemm plan --shapes -", "line 2"}};
    for (int i = 0; i < COUNT_OF(bad); i++) assert_has(run(2, bad[i][0]), bad[i][1]);
}

TEST(plan_covers_each_scheme_and_shape_once) {
    run(0, "nibblemm plan --scheme W4A8,nf4-g64 --scheme=w4a8 --shapes diffusion --shape "
           "77x640x768 --csv plan.csv");
    assert_has(run(0, "head -2 plan.csv"), "scheme,M,N,K,config,reason\nw4a8,8,1152,256,");
    assert_int_equal(strtol(run(0, "wc -l <plan.csv"), NULL, 10), 1 + 2 * 56);
    /* Its own output is a list of shapes too. */
    run(0, "nibblemm plan --scheme w4a8,nf4-g64 --shapes plan.csv --csv again.csv && cmp plan.csv "
           "again.csv");
}

TEST(a_recipe_needs_no_gpu_and_the_contract_explains_it) {
    const char *output = run(0, "nibblemm recipe --arch sm_90a --scheme w3a16-g64 --shape 9x64x512 "
                                "--config wgmma-m16-n64-g1x2-c2-k2 | tee recipe");
    assert_has(output, "#define TILE_M 16\n");
    assert_has(output, "#define WRITER \"cuda/kernels/write_cluster.cuh\"\n");
    assert_string_equal(run(0, "for name in $(sed -n 's/^#define \\(\\w*\\).*/\\1/p' recipe); do "
                               "grep -q \"^.\\* *$name  \" '" CONTRACT "' || echo $name; done"),
                        "");
    assert_has(run(2, "nibblemm recipe --device cpu --scheme w4a8 --shape 1x8x8"), "only GPU");
    assert_has(run(2, "nibblemm recipe --arch sm_80 --scheme w4a8"), "usage:");
    assert_has(run(2, "nibblemm recipe --arch sm_80 --scheme w4a8 --shape 1x8x8 --config '*'"),
               "name one");
}

TEST(csv_on_standard_output_follows_the_table) {
    const char *output = run(0, "nibblemm plan --csv /dev/stdout >both && cat both");
    assert_has(output, " why\n");
    assert_has(output, "\nscheme,M,N,K,config,reason\n");
}

TEST(text_from_a_file_stays_in_its_cell) {
    run(0, "nibblemm sweep --device cpu --scheme lut2 --shape 1x8x8 --csv times.csv && "
           "nibblemm fit times.csv --out odd && sed -i 's/^device .*/device a\",=1/' odd/*.tree");
    assert_has(run(0, "nibblemm plan --device cpu --scheme lut2 --trees odd --csv /dev/stdout"),
               "fitted on a\"\",=1\"\n");
}

TEST(a_utf16_file_is_read) {
    assert_has(run(0, "printf '\\377\\3767\\0,\\0008\\0,\\0009\\0' >wide && nibblemm plan --shapes "
                      "wide --csv wide.csv && cat wide.csv"),
               "fp8,7,8,9,");
}

TEST(a_failed_run_leaves_the_old_file) {
    run(2, "mkdir kept && echo old >kept/out.csv && nibblemm plan --scheme w4a4-h64 --shape 1x1x64 "
           "--shape 1x1x65 --csv kept/out.csv");
    assert_string_equal(run(0, "ls kept; cat kept/*"), "out.csv\nold\n");
    const char *output = run(1, "nibblemm bench --csv missing/out.csv");
    assert_string_equal(output,
                        "nibblemm: cannot write missing/out.csv: No such file or directory\n");
}

TEST(check_passes_and_lists_its_trials) {
    assert_has(run(0, "nibblemm check --scheme w4a8 --dtype bf16 --shape 3x5x7 --csv check.csv"),
               "cases passed");
    assert_has(run(0, "cat check.csv"), "\nw4a8,weights,,,bf16,0,3,0\n");
}

TEST(check_ends_with_lines_for_a_report) {
    const char *output = run(0, "echo 3,5,7 >own && nibblemm check --device cpu --arch generic "
                                "--scheme w4a8 --config weights --shapes \"$PWD/own\" | tail -5");
    assert_has(output, nmm_version());
    assert_has(output, "\n  code      generic\n"
                       "  options   --scheme --shapes --device --arch --config\n");
    assert_has(output, " passed and 0 failed, in ");
    assert_null(strstr(output, "own"));
}

/* The stand-in is a Hopper card that runs no kernel, so every case fails. */
TEST(a_report_names_the_card_and_what_failed_but_no_path) {
    const char *output =
        run(0, "export NIBBLEMM_NVRTC='" STAND_IN "' NIBBLEMM_CACHE_DIR=/dev/null/cache; "
               "export LD_LIBRARY_PATH=\"${NIBBLEMM_NVRTC%/*}\"; nibblemm check --arch sm_120 "
               "--scheme w4a8 --config 'async-m128-*' --shape 3x5x7 --overlap >log; "
               "test $? = 1 && sed '1,/paste these lines/d' log");
    assert_has(output, "  device    Stand-in sm_90, 132 SMs\n  code      sm_120\n"
                       "  driver    CUDA 13.0, on an sm_90 card\n  NVRTC     13.0\n"
                       "  options   --scheme --shape --arch --config --overlap\n"
                       "  cases     0 passed and ");
    assert_has(output, "trials by config:  async-m128-");
    assert_null(strstr(output, "libcuda"));
}

/* Field `index` of a row of CSV. */
static double number_at(const char *row, int index) {
    while (index--) row += strcspn(row, ",") + 1;
    return strtod(row, NULL);
}

TEST(bench_derives_its_columns_from_the_time) {
    const char *output = run(0, "nibblemm bench --scheme w8a8,nf4-g64-h32 --shape 4x400x256 "
                                "--shape 40x400x256 --config best --csv bench.csv");
    assert_has(output, "geometric means");
    assert_has(output, "own choice, behind the best\nw8a8 ");
    assert_string_equal(run(0, "grep -c ',ok$' bench.csv"), "4\n");
    const char *row = run(0, "grep ^w8a8,4,400,256, bench.csv");
    double microseconds = number_at(row, 5), output_bytes = strstr(output, "in fp32; ") ? 4 : 2;
    double bytes = 400 * 256 + 400 * 4 + 4 * 256 + 4 * 400 * output_bytes;
    assert_float_equal(number_at(row, 6) * microseconds * 1e6 / bytes, 1, 1e-4);
    assert_float_equal(number_at(row, 7) * microseconds * 1e6 / (2 * 4 * 400 * 256), 1, 1e-4);
    assert_float_equal(number_at(row, 10) * microseconds, number_at(row, 9),
                       1e-4 * number_at(row, 9));
    assert_true(number_at(row, 11) > 0);
}

TEST(bench_generates_the_shapes_that_sweep_does) {
#define SAMPLE "--device cpu --scheme w8a8 --sample 2 --seed 3"
    run(0, "nibblemm bench " SAMPLE " --no-baseline --csv bench.csv");
    run(0, "nibblemm sweep " SAMPLE " --csv sample.csv");
    const char *timed = run(0, "sed 1d bench.csv | cut -d, -f1-4 | sort");
    assert_has(timed, "w8a8,");
    assert_string_equal(timed, run(0, "sed 1d sample.csv | cut -d, -f7-10 | sort -u"));
}

TEST(a_sweep_times_the_configs_that_plan_lists) {
    const char *timed = run(0, "nibblemm bench --scheme w4a8 --shape 8x64x128 --config all "
                               "--no-baseline --csv all.csv >log && cut -d, -f5 all.csv");
    assert_string_equal(timed, run(0, "nibblemm plan --scheme w4a8 --shape 8x64x128 --config all "
                                      "--csv all.csv >log && cut -d, -f5 all.csv"));
}

TEST(the_watchdog_names_what_hung) {
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        if (!freopen("hung", "w", stderr)) _exit(3);
        setbuf(stderr, NULL);
        watchdog_start(0.01);
        watch_begin("the slow case", 1);
        sleep(60);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(WEXITSTATUS(status), 1);
    assert_has(run(0, "cat hung"), "HUNG the slow case");
}

int main(void) {
    const struct CMUnitTest tests[] = {RUN(help_and_version),
                                       RUN(info_lists_each_part),
                                       RUN(misuse_is_explained),
                                       RUN(plan_covers_each_scheme_and_shape_once),
                                       RUN(a_recipe_needs_no_gpu_and_the_contract_explains_it),
                                       RUN(csv_on_standard_output_follows_the_table),
                                       RUN(text_from_a_file_stays_in_its_cell),
                                       RUN(a_utf16_file_is_read),
                                       RUN(a_failed_run_leaves_the_old_file),
                                       RUN(check_passes_and_lists_its_trials),
                                       RUN(check_ends_with_lines_for_a_report),
                                       RUN(a_report_names_the_card_and_what_failed_but_no_path),
                                       RUN(bench_derives_its_columns_from_the_time),
                                       RUN(bench_generates_the_shapes_that_sweep_does),
                                       RUN(a_sweep_times_the_configs_that_plan_lists),
                                       RUN(the_watchdog_names_what_hung)};
    char folder[] = "command-XXXXXX", removal[64];
    if (!mkdtemp(folder) || chdir(folder)) return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    snprintf(removal, sizeof removal, "rm -r ../%s", folder);
    return system(removal) || finish_tests(failures); // NOLINT(cert-env33-c)
}
