/* The disk cache: one file for each key, published by rename, so processes need no lock.
 * A fault of the cache is a miss, never an error. `root` may be NULL, for no cache. */
#ifndef NMM_CORE_STORE_H
#define NMM_CORE_STORE_H

#include <stdbool.h>

#include "nibblemm.h"

/* Bytes from malloc. */
typedef struct blob {
    void *data;
    size_t bytes;
} blob;

/* `shelf` is a folder under `root`, for one kind of entry. */
bool store_read(const char *root, const char *shelf, const char *key, blob *value);
void store_write(const char *root, const char *shelf, const char *key, blob value);

#endif
