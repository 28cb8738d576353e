/* Opening a file, and the calls that need no device. */
#include "file/file.h"

#include <stdlib.h>
#include <string.h>

#include "base/arguments.h"

#define PATH_SHOWN 256 /* so that the message has room for the cause */

nmm_status blame_file(const char *path, nmm_status status) {
    if (status == NMM_OK) return status;
    size_t length = strlen(path), cut = length > PATH_SHOWN ? length - PATH_SHOWN : 0;
    return FAIL(status, "%s%s: %s", cut ? "..." : "", path + cut, nmm_last_error());
}

static nmm_status fill_file(const char *path, nmm_file *file) {
    size_t stem;
    TRY((ends_in(path, ".json", &stem) ? open_index : open_container)(path, &file->container));
    file->path = strdup(path);
    return file->path ? list_entries(file) : NO_MEMORY("a path");
}

nmm_status nmm_file_open(const char *path, nmm_file **file) {
    CHECK_GIVEN(path);
    CHECK_GIVEN(file);
    nmm_file *opened = calloc(1, sizeof *opened);
    if (!opened) return NO_MEMORY("a file");
    nmm_status status = blame_file(path, fill_file(path, opened));
    if (status == NMM_OK) *file = opened;
    else nmm_file_close(opened);
    return status;
}

void nmm_file_close(nmm_file *file) {
    if (!file) return;
    close_container(&file->container);
    free(file->path);
    free(file->entries.items);
    free(file->names);
    free(file);
}

nmm_status nmm_file_list(const nmm_file *file, const nmm_file_entry **entries, int64_t *count) {
    CHECK_GIVEN(file);
    CHECK_GIVEN(entries);
    CHECK_GIVEN(count);
    *entries = file->entries.items;
    *count = (int64_t)file->entries.count;
    return NMM_OK;
}

nmm_status nmm_file_find(const nmm_file *file, const char *name, const nmm_file_entry **entry) {
    CHECK_GIVEN(file);
    CHECK_GIVEN(name);
    CHECK_GIVEN(entry);
    const nmm_file_entry *found = find_named(&file->entries, name);
    if (!found) return blame_file(file->path, REFUSE("it has no entry \"" NAME "\"", name));
    *entry = found;
    return NMM_OK;
}

static nmm_status read_entry(const container *c, const nmm_file_entry *e, size_t offset,
                             size_t bytes, void *to) {
    if (e->format.family)
        return REFUSE("\"" NAME "\" is a quantized weight; nmm_file_load takes those", e->name);
    if (offset > e->bytes || bytes > e->bytes - offset)
        return REFUSE("\"" NAME "\" has %zu bytes, so %zu from byte %zu pass its end", e->name,
                      e->bytes, bytes, offset);
    return read_tensor(c, find_named(&c->tensors, stored_name(e)), offset, bytes, to);
}

nmm_status nmm_file_read(const nmm_file *file, const char *name, size_t offset, size_t bytes,
                         void *to) {
    const nmm_file_entry *e;
    TRY(nmm_file_find(file, name, &e));
    if (bytes) CHECK_GIVEN(to);
    return blame_file(file->path, read_entry(&file->container, e, offset, bytes, to));
}
