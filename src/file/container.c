/* It reads with pread: a mapping would raise SIGBUS if the file then shrank. */
#include "file/container.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define LENGTH_BYTES 8
#define NOT_SAFETENSORS "it is not a safetensors file, or it is truncated: "

static nmm_status cannot_read(void) { return FAIL(NMM_IO_FAILED, "it cannot be read: %m"); }

static nmm_status read_at(const container *c, int64_t offset, size_t bytes, void *to) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(c->descriptor, (char *)to + done, bytes - done, offset + (off_t)done);
        if (got == 0) return FAIL(NMM_IO_FAILED, "the file was truncated after it was opened");
        if (got < 0 && errno != EINTR) return cannot_read();
        if (got > 0) done += (size_t)got;
    }
    return NMM_OK;
}

nmm_status read_tensor(const container *c, const tensor *t, size_t offset, size_t bytes, void *to) {
    if (t->shard) c = t->shard;
    return blame("tensor", t->name, read_at(c, c->data_at + t->begin + (int64_t)offset, bytes, to));
}

static nmm_status check_place(const container *c, const tensor *t, int64_t next,
                              int64_t data_bytes) {
    uint64_t bits = 1;
    for (int i = 0; i <= t->axes; i++)
        if (__builtin_mul_overflow(bits, i < t->axes ? shape_of(c, t)[i] : t->type->bits, &bits))
            return REFUSE("its shape is too large");
    if (bits % 8) return REFUSE("its %" PRIu64 " bits are no whole number of bytes", bits);
    if ((int64_t)(bits / 8) != t->end - t->begin)
        return REFUSE("its dtype and shape need %" PRIu64
                      " bytes, but its data_offsets give %" PRId64,
                      bits / 8, t->end - t->begin);
    if (t->begin != next)
        return REFUSE("it starts at byte %" PRId64 " of the data, and not at %" PRId64
                      "; tensors must leave no gap, and must not overlap",
                      t->begin, next);
    if (t->end > data_bytes)
        return REFUSE("it ends at byte %" PRId64 " of the data, which has %" PRId64
                      "; the file is truncated",
                      t->end, data_bytes);
    return NMM_OK;
}

static int compare_places(const void *a, const void *b) {
    const tensor *left = a, *right = b;
    if (left->begin != right->begin) return left->begin > right->begin ? 1 : -1;
    return (left->end > right->end) - (left->end < right->end);
}

static nmm_status check_places(container *c, int64_t data_bytes) {
    int64_t next = 0;
    if (c->tensors.count) qsort(c->tensors.items, c->tensors.count, sizeof(tensor), compare_places);
    EACH_ITEM(const tensor, t, c->tensors) {
        TRY(blame("tensor", t->name, check_place(c, t, next, data_bytes)));
        next = t->end;
    }
    sort_by_name(&c->tensors);
    if (next == data_bytes) return NMM_OK;
    return REFUSE("%" PRId64 " bytes follow its last tensor", data_bytes - next);
}

nmm_status read_header_text(container *c, int64_t offset, uint64_t length) {
    if (length > MAX_HEADER_BYTES)
        return REFUSE("its header is too large; the limit is %d bytes", MAX_HEADER_BYTES);
    c->data_at = offset + (int64_t)length;
    c->header = calloc(length + 1, 1);
    return c->header ? read_at(c, offset, length, c->header) : NO_MEMORY("the header of a file");
}

static nmm_status read_header(container *c, int64_t file_bytes) {
    uint8_t start[LENGTH_BYTES];
    if (file_bytes < LENGTH_BYTES)
        return REFUSE(NOT_SAFETENSORS "it has %" PRId64 " bytes", file_bytes);
    TRY(read_at(c, 0, LENGTH_BYTES, start));
    uint64_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++) length |= (uint64_t)start[i] << 8 * i;
    if (length > (uint64_t)file_bytes - LENGTH_BYTES)
        return REFUSE(NOT_SAFETENSORS "its header would take %" PRIu64 " of its %" PRId64 " bytes",
                      length, file_bytes);
    TRY(read_header_text(c, LENGTH_BYTES, length));
    return parse_header(c, length);
}

nmm_status open_regular_file(const char *path, container *c, int64_t *bytes) {
    *c = (container){.tensors = LIST_OF(tensor), .notes = LIST_OF(note), .sizes = LIST_OF(int64_t)};
    /* Without O_NONBLOCK, opening a FIFO waits for a writer. */
    c->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    struct stat facts;
    if (c->descriptor < 0 || fstat(c->descriptor, &facts) != 0) return cannot_read();
    if (!S_ISREG(facts.st_mode)) return FAIL(NMM_IO_FAILED, "it is not a regular file");
    *bytes = facts.st_size;
    return NMM_OK;
}

nmm_status open_container(const char *path, container *c) {
    int64_t bytes = 0;
    TRY(open_regular_file(path, c, &bytes));
    TRY(read_header(c, bytes));
    return check_places(c, bytes - c->data_at);
}

static void close_one(container *c) {
    if (c->descriptor >= 0) close(c->descriptor);
    free(c->header);
    free(c->tensors.items);
    free(c->notes.items);
    free(c->sizes.items);
}

void close_container(container *c) {
    for (int i = 0; i < c->shard_count; i++) close_one(&c->shards[i]);
    free(c->shards);
    close_one(c);
}
