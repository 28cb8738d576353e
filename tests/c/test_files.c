/* The calls on files. tests/python/test_c_files*.py compare what they take with what Python does.
 */
#include "harness.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "file/members.h"
#include "format/format.h"

/* It holds "w", "same" that is tied to it, a "stack" of three, and a "bias" of 1, 2 and 3. */
#define MODEL SEEDS "/file/model"

static nmm_file *open_file(const char *path) {
    nmm_file *file;
    assert_ok(nmm_file_open(path, &file));
    return file;
}

static const char *new_path(void) {
    char *path = temporary(64, 1);
    snprintf(path, 64, "%s/file", test_folder());
    return path;
}

static const char *copy_of(const char *original) {
    const char *path = new_path();
    blob contents;
    assert_ok(read_whole_file(original, 1 << 20, &contents));
    FILE *copy = fopen(path, "wb");
    assert_true(fwrite(contents.data, contents.bytes, 1, copy) == 1 && !fclose(copy));
    free(contents.data);
    return path;
}

TEST(the_table_has_each_member_of_each_family) {
    for (nmm_family id = NMM_W4A4; family_of(id); id++) {
        nmm_format format;
        nmm_format_info info;
        assert_ok(parse_scheme(family_of(id)->name, &format));
        assert_ok(nmm_format_describe(&format, &info));
        EACH_MEMBER(m) *array_in(&info.plain, m) = (nmm_array){0};
        for (size_t at = 0; at < sizeof info.plain; at += sizeof(int64_t))
            if (*((const char *)&info.plain + at))
                fail_msg("%s has a member that src/file/members.c lacks", info.scheme);
    }
}

TEST(the_weights_of_the_first_release_keep_their_values) {
    nmm_file *file = open_file(RELEASED "/weights-v1.safetensors");
    container dense;
    assert_ok(open_container(RELEASED "/weights-v1-dense.safetensors", &dense));
    EACH_ITEM(const tensor, t, dense.tensors) {
        nmm_weight weight = {0};
        assert_ok(nmm_file_load(under_test.device, file, t->name, &weight, NULL));
        nmm_array got = poisoned(NMM_F32, weight.format.n, weight.format.k);
        nmm_array wanted = new_array(NMM_F32, got.rows, got.cols);
        assert_int_equal(tensor_bytes(t), got.rows * got.cols * 4);
        assert_ok(read_tensor(&dense, t, 0, tensor_bytes(t), wanted.data));
        assert_ok(nmm_dequantize(under_test.device, &weight, &got, NULL));
        assert_memory_equal(on_host(got).data, wanted.data, tensor_bytes(t));
        assert_ok(nmm_free(under_test.device, weight.data));
    }
    assert_true(dense.tensors.count > 1 && dense.tensors.count == file->entries.count);
    close_container(&dense);
    nmm_file_close(file);
}

TEST(misuse_is_refused) {
    nmm_file *file = open_file(MODEL);
    nmm_context *device = under_test.device;
    const nmm_file_entry *entry = NULL;
    nmm_weight weight = {0};
    float values[3] = {0};
    assert_refused(nmm_file_open(NULL, &file), "path", "NULL");
    assert_refused(nmm_file_list(file, &entry, NULL), "count", "NULL");
    assert_refused(nmm_file_find(file, "w.codes", &entry), "", "it has no entry \"w.codes\"");
    assert_refused(nmm_file_load(device, NULL, "w", &weight, NULL), "file", "NULL");
    assert_refused(nmm_file_load(device, file, "bias", &weight, NULL), "", "is not quantized");
    assert_refused(nmm_file_load(device, file, "w", &(nmm_weight){.reserved = {1}}, NULL), "weight",
                   "reserved");
    assert_refused(nmm_file_read(file, "w", 0, 1, values), "", "is a quantized weight");
    assert_refused(nmm_file_read(file, "bias", 0, 4, NULL), "to", "NULL");
    assert_refused(nmm_file_read(file, "bias", 4, 12, values), "", "pass its end");
    assert_refused(nmm_file_read(file, "bias", SIZE_MAX, 2, values), "", "pass its end");
    assert_true(!entry && !weight.data && values[0] == 0);
    assert_ok(nmm_file_read(file, "bias", 4, 8, values));
    assert_true(values[0] == 2 && values[1] == 3 && values[2] == 0);
    nmm_file_close(file);
    nmm_file_close(NULL);
}

TEST(the_callers_memory_gets_a_whole_stack_or_nothing) {
    const char *path = copy_of(MODEL);
    nmm_file *file = open_file(path);
    nmm_context *device = under_test.device;
    nmm_weight own = {0};
    assert_ok(nmm_file_load(device, file, "stack", &own, NULL));
    nmm_array wanted = new_array(NMM_U8, 1, (int64_t)own.bytes),
              room = poisoned(NMM_U8, 1, wanted.cols);
    assert_ok(nmm_copy(device, wanted.data, own.data, own.bytes, NULL));
    assert_ok(nmm_free(device, own.data));
    nmm_weight given = {.data = room.data, .bytes = own.bytes};
    assert_ok(nmm_file_load(device, file, "stack", &given, NULL));
    assert_true(given.format.experts == 3 && formats_equal(&given.format, &own.format));
    assert_memory_equal(on_host(room).data, wanted.data, own.bytes);

    room = poisoned(NMM_U8, 1, wanted.cols);
    given = (nmm_weight){.data = room.data, .bytes = own.bytes - 1};
    assert_refused(nmm_file_load(device, file, "stack", &given, NULL), path, "bytes");
    given.bytes++;
    off_t last_scale = file->container.data_at + tensor_of(file, "stack", SCALES)->end - 4;
    int descriptor = open(path, O_WRONLY);
    assert_true(pwrite(descriptor, &(float){NAN}, 4, last_scale) == 4 && !close(descriptor));
    assert_refused(nmm_file_load(device, file, "stack", &given, NULL), path,
                   "\"stack\": expert 2: scales");
    assert_untouched(room);
    assert_int_equal(given.format.family, NMM_FAMILY_NONE);
    nmm_file_close(file);
}

TEST(a_file_that_is_cut_short_before_or_after_it_is_opened) {
    const char *path = copy_of(MODEL);
    nmm_file *file = open_file(path), *again = NULL;
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    for (off_t bytes = facts.st_size - 1; bytes >= 0; bytes--) {
        assert_int_equal(truncate(path, bytes), 0);
        assert_refused(nmm_file_open(path, &again), path, "truncated");
    }
    nmm_weight weight = {0};
    assert_fails(nmm_file_load(under_test.device, file, "same", &weight, NULL), NMM_IO_FAILED,
                 "\"w.codes\": the file was truncated");
    assert_fails(nmm_file_read(file, "bias", 0, 4, &facts), NMM_IO_FAILED, "truncated");
    assert_true(!again && !weight.data);
    nmm_file_close(file);
}

TEST(only_a_regular_file_opens) {
    const char *path = new_path();
    nmm_file *file;
    assert_fails(nmm_file_open(path, &file), NMM_IO_FAILED, "No such file");
    assert_int_equal(mkfifo(path, 0600), 0);
    assert_fails(nmm_file_open(path, &file), NMM_IO_FAILED, "not a regular file");
    assert_fails(nmm_file_open(test_folder(), &file), NMM_IO_FAILED, "not a regular file");
    assert_fails(nmm_file_open(memset(temporary(5000, 1), 'a', 4999), &file), NMM_IO_FAILED,
                 "too long");
}

/* Of a header that is `start`, and then `item` many times. A hole makes up the rest of it. */
static nmm_status open_repeating(uint64_t length, const char *start, const char *item, int count) {
    const char *path = new_path();
    FILE *to = fopen(path, "wb");
    fwrite(&length, sizeof length, 1, to);
    fputs(start, to);
    while (count--) fputs(item, to);
    assert_true(!fclose(to) && !truncate(path, (off_t)(sizeof length + length)));
    nmm_file *file;
    return nmm_file_open(path, &file);
}

TEST(each_limit_is_stated) {
    assert_refused(open_repeating(MAX_HEADER_BYTES + 1, "{", "", 0), "",
                   "the limit is 100000000 bytes");
    assert_refused(
        open_repeating(1 << 23, "{\"__metadata__\":{", "\"\":\"\",", MAX_HEADER_ITEMS + 1), "",
        "keys in its metadata; the limit is 1048576");
    assert_refused(open_repeating(1 << 10, "{\"x\":{\"shape\":[", "1,", MAX_AXES + 1), "",
                   "over 64 axes");
}

static int32_t always(void *argument) { return argument == NULL; }

TEST(a_load_can_be_interrupted) {
    nmm_file *file = open_file(MODEL);
    nmm_context *context;
    nmm_weight weight = {0};
    assert_ok(nmm_context_create(&(nmm_context_options){"cpu", .interrupted = always}, &context));
    assert_fails(nmm_file_load(context, file, "stack", &weight, NULL), NMM_INTERRUPTED, "");
    assert_null(weight.data);
    nmm_context_destroy(context);
    nmm_file_close(file);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(the_table_has_each_member_of_each_family),
                                       RUN(the_weights_of_the_first_release_keep_their_values),
                                       RUN(misuse_is_refused),
                                       RUN(the_callers_memory_gets_a_whole_stack_or_nothing),
                                       RUN(a_file_that_is_cut_short_before_or_after_it_is_opened),
                                       RUN(only_a_regular_file_opens),
                                       RUN(each_limit_is_stated),
                                       RUN(a_load_can_be_interrupted)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
