/* sweep, fit, tune and cache, each in an empty folder with a cache of its own. */
#include "shell.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/archive.h"
#include "base/files.h"
#include "fit/sweep_file.h"
#include "shapes/shapes.h"
#include "tune/tree.h"

#define SWEEP "nibblemm sweep --device cpu --scheme w4a8 --shape 3x256x256 --shape 9x128x512 "
#define TUNE "nibblemm tune --device cpu --scheme w4a8 --shape 3x256x256"
#define PLAN "nibblemm plan --device cpu --scheme w4a8 --shape 4x256x256"
#define SMS 100

static int enter_folder(void **state) {
    return begin_test(state) || chdir(test_folder()) || setenv("NIBBLEMM_CACHE_DIR", "cache", 1) ||
           setenv("OMP_NUM_THREADS", "1", 1);
}

static sweep_rows rows_of(const char *path) {
    sweep_rows rows = {0};
    assert_ok(load_sweep(path, &rows));
    return rows;
}

TEST(a_sweep_resumes_after_a_torn_line) {
    assert_has(run(0, SWEEP "--csv s.csv --seconds 1e-9"), "time is up");
    assert_int_equal(rows_of("s.csv").count, 0);
    assert_has(run(0, SWEEP "--csv s.csv"), "added 2 products");
    assert_has(run(0, "cp s.csv whole.csv; " SWEEP "--csv s.csv && cmp s.csv whole.csv"),
               "0 products to measure; 2 are");
    assert_has(run(0, "truncate -s -4 s.csv; " SWEEP "--csv s.csv"),
               "1 products to measure; 1 are");
    sweep_rows rows = rows_of("s.csv");
    assert_true(rows.count > rows_of("whole.csv").count);
    const sweep_row *best = fastest_row(rows_at(&rows, "w4a8", (shape){3, 256, 256}));
    assert_has(run(0, "nibblemm bench --device cpu --scheme w4a8 --shape 3x256x256 --no-baseline "
                      "--best-of s.csv"),
               best->config->name);
}

TEST(a_sweep_harms_no_other_file) {
    assert_has(run(2, "printf notes > n; " SWEEP "--csv n"), "no sweep's file");
    assert_string_equal(run(0, "cat n"), "notes");
    assert_has(run(2, SWEEP "--csv s.csv; " SWEEP "--csv s.csv --dtype bf16"), "another setup");
    assert_has(run(2, "exec 9< s.csv; flock 9; " SWEEP "--csv s.csv"), "another sweep is writing");
    assert_has(run(1, SWEEP "--csv ."), "cannot write");
    assert_has(run(2, SWEEP), "--csv");
    assert_has(run(2, SWEEP "--csv t.csv --config '!*'"), "no config");
}

TEST(shards_merge_into_a_tree_that_the_library_follows) {
    run(0, SWEEP "--config 'panel-*' --csv 1.csv --shard 1/2 && " SWEEP
                 "--config 'panel-*' --csv 2.csv --shard 2/2");
    assert_int_equal(rows_of("1.csv").items[0].size.m, 3);
    assert_int_equal(rows_of("2.csv").items[0].size.m, 9);
    assert_has(run(0, "nibblemm fit 1.csv 2.csv --out trees"), "fitted to: 2 shapes");
    assert_has(run(0, "cat 1.csv 2.csv | nibblemm fit /dev/stdin"), "fitted to: 2 shapes");
    assert_has(run(0, PLAN), "stream-");
    assert_has(run(0, PLAN " --trees trees"), "panel-");
    assert_has(run(0, "NIBBLEMM_TREES=$(ls trees/*.tree) " PLAN), "the w4a8 tree");
    assert_has(run(2, PLAN " --trees 1.csv"), "1.csv, line 1");
    assert_has(run(1, PLAN " --trees missing"), "cannot read missing");
}

static const config model_configs[] = {
    {"narrow", 16, 64, 128, 1, true, 0},  {"split", 16, 64, 128, 4, true, 0},
    {"medium", 64, 128, 128, 1, true, 0}, {"tall", 192, 128, 128, 1, true, 0},
    {"wide", 128, 256, 128, 1, true, 0},  {"slow", 128, 256, 128, 1, true, 0},
    {"faulty", 128, 128, 128, 1, true, 0}};
enum { SLOW = 5, FAULTY };

/* A made-up card: waves of tiles, a floor from memory, and 1% of noise. */
static void write_model_sweep(const shape_list *shapes) {
    FILE *file = fopen("model.csv", "w");
    assert_non_null(file);
    fputs(sweep_header, file);
    generator g = {0};
    sweep_setup setup = {"Model", "sm_1", "0", "bf16", SMS, 0};
    for (const shape *s = shapes->items; s < shapes->items + shapes->count; s++) {
        for (const config *c = model_configs; c < model_configs + COUNT_OF(model_configs); c++) {
            int64_t waves =
                ceil_div(ceil_div(s->m, c->tile_m) * ceil_div(s->n, c->tile_n) * c->split_k, SMS);
            double tile =
                (double)s->k / c->split_k * (c->tile_m + 24) * (c->tile_n + 24) / 8e6 + 0.5;
            double us =
                2 + 0.3 * c->split_k + fmax((double)waves * tile, (double)(s->n * s->k) / 6e6);
            us *= random_between(&g, 0.99F, 1.01F) * (c == &model_configs[SLOW] ? 1.3 : 1);
            if (c == &model_configs[FAULTY]) us = s == shapes->items ? NAN : us / 2;
            print_sweep_row(file, &(sweep_row){&setup, "w4a8", *s, c, us});
        }
    }
    assert_int_equal(fclose(file), 0);
}

static void assert_c_agrees(const tree *t, const shape_list *shapes) {
    FILE *main_file = fopen("main.c", "w");
    assert_non_null(main_file);
    fputs("#include \"model-sm_1-w4a8.c\"\n#include <string.h>\n"
          "static int any(const char *name) { return *name; }\nint main(void) { return 0",
          main_file);
    for (const shape *s = shapes->items; s < shapes->items + shapes->count; s++) {
        int at = tree_choose(t, (extent){(double)s->m, (double)s->n, (double)s->k, 84},
                             model_configs, COUNT_OF(model_configs));
        assert_in_range(at, 0, SLOW - 1);
        fprintf(main_file, "|| strcmp(choose_config(%d, %d, %d, 84, any), \"%s\")\n", (int)s->m,
                (int)s->n, (int)s->k, model_configs[at].name);
    }
    fputs("; }\n", main_file);
    assert_int_equal(fclose(main_file), 0);
    run(0, C_COMPILER " -Wall -Wextra -Werror main.c -lm && ./a.out");
}

TEST(fit_learns_waves_and_its_files_agree) {
    shape_list shapes = {0};
    add_sample(&shapes, 240, 0, true, false);
    write_model_sweep(&shapes);
    const char *output = run(0, "nibblemm fit model.csv --out .");
    assert_has(output, "of 6 configs");
    assert_has(output, "failed at some shape: 1");
    assert_has(output, "held out: 240 shapes, ");
    assert_true(strtod(strstr(output, "held out: 240 shapes, ") + strlen("held out: 240 shapes, "),
                       NULL) < 2);
    assert_has(run(0, "grep -c '<title>' model-sm_1-w4a8.svg"), "480");

    blob text;
    tree *t = temporary(1, sizeof *t);
    assert_ok(read_whole_file("model-sm_1-w4a8.tree", MAX_TREE_BYTES, &text));
    assert_ok(parse_tree("the tree", text.data, text.bytes, t));
    free(text.data);
    assert_c_agrees(t, &shapes);
    assert_has(run(0, "nibblemm fit model.csv --keep 2 --leaves 1"), "kept 2 of 6");
    assert_has(run(0, "head -2 model.csv > first; nibblemm fit model.csv --hold-out first"),
               "held out: 5 shapes");
}

TEST(fit_takes_another_programs_columns_and_explains_bad_ones) {
    const char *output = run(0, "printf "
                                "'scheme,M,N,K,BM,SPLIT,us\\r\\nbf16,1,8,8,,,9\\nw4a8,1,8,8,8,1,"
                                "5\\nw4a8,1,8,8,8,2,4\\n' > a;"
                                "nibblemm fit a --out . && cat any-w4a8.tree");
    assert_has(output, "pick BM8-SPLIT2");
    const char *const bad[][2] = {
        {"M,N,K,us\n", "line 1: there is no column \"scheme\""},
        {"scheme,M,N,K,config,us\nw4a8,1,2,3,a\n", "line 2: it has 5 columns"},
        {"scheme,M,N,K,config,us\nw4a8,1,2.5,3,a,1\n", "N is \"2.5\""},
        {"scheme,M,N,K,config,us\nw4a8,1,2,3,a,-1\n", "us is \"-1\""},
        {"scheme,M,N,K,config,us\nw4a8,1,2,3,<a>,1\n", "letters"}};
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_refused(parse_sweep("text", bad[i][0], strlen(bad[i][0]), &(sweep_rows){0}), "text",
                       bad[i][1]);
    assert_has(run(2, "nibblemm fit a --hold-out a"), "no shape is left");
    assert_has(run(2, "nibblemm fit a --scheme nf4"), "no times");
    assert_has(run(2, "nibblemm fit"), "FILE");
}

TEST(a_tree_whose_leaf_has_no_kept_config_loads) {
    run(0, SWEEP "--config 'panel-*' --csv s.csv");
    assert_has(run(0, "nibblemm fit s.csv --tolerance inf --out trees"), "kept 0 of");
    assert_has(run(0, PLAN " --trees trees"), "panel-");
}

TEST(trees_for_two_counts_of_processors_get_two_files) {
    run(0,
        "printf 'processors,scheme,M,N,K,config,us\\n4,w4a8,1,8,8,a,5\\n8,w4a8,1,8,8,b,3\\n' > s;"
        "nibblemm fit s --out .");
    assert_has(run(0, "cat any-w4a8-p4.tree"), "pick a");
    assert_has(run(0, "cat any-w4a8-p8.tree"), "pick b");
}

TEST(winners_travel_in_an_archive) {
    assert_has(run(0, TUNE), "measured at M=3");
    assert_has(run(0, "nibblemm cache list"), "  w4a8 4x256x256, x fp32");
    run(0, "nibblemm cache export a && touch cache/winners/notes && nibblemm cache clear kernels");
    assert_has(run(0, "nibblemm cache clear && ls cache/winners/notes"), "removed 1 ");
    assert_has(run(0, PLAN), "the w4a8 tree");
    assert_has(run(0, "nibblemm cache import a"), "imported 1 ");
    assert_has(run(0, PLAN), "measured at M=3");
    assert_has(run(1, "NIBBLEMM_CACHE_DIR=a/b nibblemm cache import a"), "cannot write");
    assert_has(run(1, "NIBBLEMM_CACHE_DIR=a/b " TUNE), "cannot write");
    assert_has(run(2, "nibblemm cache clear all"), "kernels, winners");
    assert_has(run(2, "nibblemm cache import"), "usage");
}

TEST(a_damaged_archive_imports_nothing_and_a_key_names_no_path) {
    assert_true(store_write("from", KERNELS_SHELF, "../../outside", (blob){"code", 4}));
    assert_true(store_write("from", WINNERS_SHELF, "/key", (blob){"junk", 4}));
    run(0, "NIBBLEMM_CACHE_DIR=from nibblemm cache export a");
    assert_has(run(2, "head -c -2 a > b; nibblemm cache import b"), "cut short");
    run(0, "test ! -e cache && rm -r from b && nibblemm cache import a && nibblemm cache list");
    assert_string_equal(run(0, "ls; find cache -type f | grep -c '^cache/[a-z]*/[0-9a-f]*$'"),
                        "a\ncache\n2\n");

    blob file;
    archive a;
    assert_ok(read_whole_file("a", MAX_ARCHIVE_BYTES, &file));
    for (size_t i = 0; i < file.bytes; i++) {
        assert_refused(parse_archive("a", file.data, i, &a), "a", "");
        ((char *)file.data)[i] ^= 8;
        assert_refused(parse_archive("a", file.data, file.bytes, &a), "a", "");
        ((char *)file.data)[i] ^= 8;
    }
    free(file.data);
}

#define IN_FOLDER(name) cmocka_unit_test_setup_teardown(name, enter_folder, end_test)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(a_sweep_resumes_after_a_torn_line),
        IN_FOLDER(a_sweep_harms_no_other_file),
        IN_FOLDER(shards_merge_into_a_tree_that_the_library_follows),
        IN_FOLDER(fit_learns_waves_and_its_files_agree),
        IN_FOLDER(fit_takes_another_programs_columns_and_explains_bad_ones),
        IN_FOLDER(a_tree_whose_leaf_has_no_kept_config_loads),
        IN_FOLDER(trees_for_two_counts_of_processors_get_two_files),
        IN_FOLDER(winners_travel_in_an_archive),
        IN_FOLDER(a_damaged_archive_imports_nothing_and_a_key_names_no_path)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
