/* The disk cache of kernels: whatever is wrong with it, the answer is a miss. */
#include "harness.h"

#include <stdlib.h>

#include <glob.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/context.h"
#include "cuda/compiler.h"
#include "cuda/libraries.h"

static char root[PATH_MAX / 2], value[4096];

static int make_root(void **state) {
    strcpy(root, "cache-test-XXXXXX");
    for (size_t i = 0; i < sizeof value; i++) value[i] = (char)(i * 7);
    return mkdtemp(root) ? begin_test(state) : 1;
}

static glob_t entries(void) {
    char pattern[PATH_MAX];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/kernels/*", root);
    glob(pattern, 0, NULL, &found);
    return found;
}

static int remove_root(void **state) {
    char shelf[PATH_MAX];
    glob_t found = entries();
    for (size_t i = 0; i < found.gl_pathc; i++) unlink(found.gl_pathv[i]);
    globfree(&found);
    snprintf(shelf, sizeof shelf, "%s/kernels", root);
    rmdir(shelf);
    return rmdir(root) | end_test(state);
}

static void put(const char *key) { store_write(root, "kernels", key, (blob){value, sizeof value}); }

static bool holds(const char *key) {
    blob found;
    if (!store_read(root, "kernels", key, &found)) return false;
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
    nmm_context context = {.cache_dir = root};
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

#define IN_NEW_ROOT(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        IN_NEW_ROOT(a_damaged_entry_misses_and_is_rewritten),
        IN_NEW_ROOT(an_unusable_folder_misses), IN_NEW_ROOT(racing_writers_never_tear_an_entry),
        IN_NEW_ROOT(a_kernel_is_compiled_once_for_each_source_and_gpu)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
