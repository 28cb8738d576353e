/* The disk cache of kernels: whatever is wrong with it, the answer is a miss. */
#include "harness.h"

#include <stdlib.h>

#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/context.h"
#include "cuda/compiler.h"
#include "cuda/libraries.h"

static char value[4096];

static glob_t entries(void) {
    char pattern[PATH_MAX];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/kernels/*", test_folder());
    glob(pattern, 0, NULL, &found);
    return found;
}

static void put(const char *key) {
    store_write(test_folder(), "kernels", key, (blob){value, sizeof value});
}

static bool holds(const char *key) {
    blob found;
    if (!store_read(test_folder(), "kernels", key, &found)) return false;
    bool whole = found.bytes == sizeof value && memcmp(found.data, value, sizeof value) == 0;
    free(found.data);
    assert_true(whole);
    return true;
}

static void flip_bit(const char *path, long at) {
    FILE *file = fopen(path, "r+b");
    assert_non_null(file);
    fseek(file, at, at < 0 ? SEEK_END : SEEK_SET);
    int byte = fgetc(file);
    fseek(file, -1, SEEK_CUR);
    fputc(byte ^ 4, file);
    fclose(file);
}

TEST(a_damaged_entry_misses_and_is_rewritten) {
    put("key");
    glob_t found = entries();
    assert_int_equal(found.gl_pathc, 1);
    const char *path = found.gl_pathv[0];
    for (int damage = 0; damage < 6; damage++) {
        assert_true(holds("key"));
        if (damage < 2) assert_int_equal(truncate(path, damage * sizeof value / 2), 0);
        else if (damage < 5) flip_bit(path, (const long[]){1, 1000, -1}[damage - 2]);
        else chmod(path, 0666);
        assert_false(holds("key"));
        put("key");
    }
    assert_false(holds("another key"));
    globfree(&found);
}

TEST(entries_are_private_and_only_ones_own_are_read) {
    mode_t mask = umask(0);
    put("key");
    umask(mask);
    glob_t found = entries();
    char *path = found.gl_pathv[0];
    struct stat file, folder;
    assert_int_equal(stat(path, &file), 0);
    assert_int_equal(file.st_mode & 0777, 0600);
    if (chown(path, geteuid() + 1, (gid_t)-1) == 0) assert_false(holds("key"));
    assert_int_equal(unlink(path), 0);
    assert_int_equal(mkfifo(path, 0600), 0);
    assert_false(holds("key"));
    assert_int_equal(stat(dirname(path), &folder), 0);
    assert_int_equal(folder.st_mode & 0777, 0700);
    globfree(&found);
}

TEST(an_unusable_folder_misses) {
    blob found;
    const char *folders[] = {NULL, "/dev/null/cache"};
    for (int i = 0; i < COUNT_OF(folders); i++) {
        store_write(folders[i], "kernels", "key", (blob){value, sizeof value});
        assert_false(store_read(folders[i], "kernels", "key", &found));
    }
}

TEST(racing_writers_never_tear_an_entry) {
    put("key");
    for (int child = 0; child < 8; child++) {
        if (fork() != 0) continue;
        for (int i = 0; i < 50; i++) put("key");
        _exit(0);
    }
    for (int i = 0; i < 1000; i++) assert_true(holds("key"));
    while (wait(NULL) > 0) {
    }
    glob_t found = entries();
    assert_int_equal(found.gl_pathc, 1);
    globfree(&found);
}

TEST(a_kernel_is_compiled_once_for_each_source_and_gpu) {
    char description[256];
    if (nvrtc_describe(description, sizeof description) != NMM_OK) skip();
    const char *recipe = "extern \"C\" __global__ void k(int *x) { *x = 1; }";
    nmm_context context = {.cache_dir = (char *)test_folder()};
    blob compiled, cached;
    assert_ok(obtain_cubin(&context, recipe, 80, &compiled));
    context.never_compile = true;
    assert_ok(obtain_cubin(&context, recipe, 80, &cached));
    assert_int_equal(cached.bytes, compiled.bytes);
    assert_memory_equal(cached.data, compiled.data, compiled.bytes);
    free(compiled.data);
    free(cached.data);
    assert_fails(obtain_cubin(&context, recipe, 86, &cached), NMM_UNAVAILABLE, "never_compile");
    assert_fails(obtain_cubin(&context, "", 80, &cached), NMM_UNAVAILABLE, "never_compile");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(a_damaged_entry_misses_and_is_rewritten),
                                       RUN(entries_are_private_and_only_ones_own_are_read),
                                       RUN(an_unusable_folder_misses),
                                       RUN(racing_writers_never_tear_an_entry),
                                       RUN(a_kernel_is_compiled_once_for_each_source_and_gpu)};
    for (size_t i = 0; i < sizeof value; i++) value[i] = (char)(i * 7);
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
