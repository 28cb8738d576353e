/* An entry is its key with a terminator, its value, and an 8-byte hash of both. */
#include "core/store.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_ENTRY_BYTES (64 << 20)
#define HASH_START 0xCBF29CE484222325U

/* FNV-1a. */
static uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001B3U;
    return hash;
}

static bool entry_path(const char *root, const char *shelf, const char *key, char path[PATH_MAX]) {
    return root && snprintf(path, PATH_MAX, "%s/%s/%016" PRIx64, root, shelf,
                            hash_bytes(HASH_START, key, strlen(key))) < PATH_MAX;
}

/* Entries hold code, so one that another user could have written is not read. */
static bool is_trusted(const struct stat *file) {
    return S_ISREG(file->st_mode) && (file->st_uid == geteuid() || file->st_uid == 0) &&
           !(file->st_mode & (S_IWGRP | S_IWOTH)) && file->st_size <= MAX_ENTRY_BYTES;
}

static bool read_file(const char *path, blob *contents) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    struct stat facts;
    bool whole = fstat(file, &facts) == 0 && is_trusted(&facts);
    *contents = (blob){whole ? malloc((size_t)facts.st_size + 1) : NULL, 0};
    whole = contents->data && read(file, contents->data, (size_t)facts.st_size) == facts.st_size;
    close(file);
    if (whole) contents->bytes = (size_t)facts.st_size;
    else free(contents->data);
    return whole;
}

bool store_read(const char *root, const char *shelf, const char *key, blob *value) {
    char path[PATH_MAX];
    blob entry;
    if (!entry_path(root, shelf, key, path) || !read_file(path, &entry)) return false;
    size_t key_bytes = strlen(key) + 1, hashed = entry.bytes - sizeof(uint64_t);
    char *bytes = entry.data;
    bool valid = entry.bytes >= key_bytes + sizeof(uint64_t) && !memcmp(bytes, key, key_bytes);
    uint64_t hash = valid ? hash_bytes(HASH_START, bytes, hashed) : 0;
    if (!valid || memcmp(&hash, bytes + hashed, sizeof hash) != 0) {
        free(bytes);
        return false;
    }
    memmove(bytes, bytes + key_bytes, hashed - key_bytes);
    *value = (blob){bytes, hashed - key_bytes};
    return true;
}

static void make_folders_above(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

static bool write_all(int file, const void *data, size_t bytes) {
    return write(file, data, bytes) == (ssize_t)bytes;
}

void store_write(const char *root, const char *shelf, const char *key, blob value) {
    char path[PATH_MAX], draft[PATH_MAX];
    if (!entry_path(root, shelf, key, path) ||
        snprintf(draft, sizeof draft, "%s.XXXXXX", path) >= PATH_MAX)
        return;
    make_folders_above(draft);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0) return;
    size_t key_bytes = strlen(key) + 1;
    uint64_t hash = hash_bytes(hash_bytes(HASH_START, key, key_bytes), value.data, value.bytes);
    bool whole = write_all(file, key, key_bytes) && write_all(file, value.data, value.bytes) &&
                 write_all(file, &hash, sizeof hash);
    if (close(file) != 0 || !whole || rename(draft, path) != 0) unlink(draft);
}
