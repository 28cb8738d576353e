/* A file of weights. Whatever opens must list entries that can be found and read, and weights that
 * load or are refused for their values. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"

#define LENGTH_BYTES 8

static void use_entry(const nmm_file *file, const nmm_file_entry *e) {
    static nmm_context *host;
    if (!host) EXPECT(create_host_context(&host) == NMM_OK);
    const nmm_file_entry *found;
    EXPECT(nmm_file_find(file, e->name, &found) == NMM_OK && found == e);
    if (e->tied_to) EXPECT(nmm_file_find(file, e->tied_to, &found) == NMM_OK && !found->tied_to);
    if (e->format.family) {
        nmm_weight weight = {0};
        EXPECT(accepted(nmm_file_load(host, file, e->name, &weight, NULL)) ==
               (weight.data != NULL));
        EXPECT(nmm_free(host, weight.data) == NMM_OK);
        return;
    }
    for (int i = 0; i < e->axes; i++) EXPECT(e->shape[i] > 0 || (e->shape[i] == 0 && !e->bytes));
    EXPECT(nmm_file_read(file, e->name, 0, e->bytes, temporary(e->bytes + 1, 1)) == NMM_OK);
}

static void use_file(int descriptor) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    nmm_file *file;
    const nmm_file_entry *entries;
    int64_t count;
    if (!accepted(nmm_file_open(path, &file))) return;
    EXPECT(nmm_file_list(file, &entries, &count) == NMM_OK);
    for (int64_t i = 0; i < count; i++) use_entry(file, &entries[i]);
    nmm_file_close(file);
}

static void fuzz(const char *bytes, size_t count) {
    int descriptor = memfd_create("fuzz", 0);
    EXPECT(write(descriptor, bytes, count) == (ssize_t)count);
    use_file(descriptor);
    /* Nearly every insertion into the header spoils its length, so try again with that mended. */
    const char *end =
        count > LENGTH_BYTES ? memmem(bytes + LENGTH_BYTES, count - LENGTH_BYTES, "]}}", 3) : NULL;
    if (end) {
        for (end += 3; end < bytes + count && *end == ' ';) end++;
        int64_t length = end - bytes - LENGTH_BYTES;
        EXPECT(pwrite(descriptor, &length, LENGTH_BYTES, 0) == LENGTH_BYTES);
        use_file(descriptor);
    }
    close(descriptor);
}
