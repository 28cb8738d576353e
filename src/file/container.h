/* A safetensors file, or the shards of an index, whatever the tensors mean. */
#ifndef NMM_FILE_CONTAINER_H
#define NMM_FILE_CONTAINER_H

#include "file/names.h"

#define MAX_HEADER_BYTES 100000000 /* the format's own limit */
#define MAX_HEADER_ITEMS (1 << 20) /* of tensors, and of keys in the metadata */
#define MAX_AXES 64
#define MAX_SHARDS 1024

typedef struct element_type {
    const char *tag;
    int bits;
    nmm_dtype dtype;  /* none if the library has no such type */
    const char *word; /* in a label, if scales may have the type */
} element_type;

typedef struct tensor {
    const char *name;
    const element_type *type;
    size_t shape_at; /* in the container's `sizes` */
    int axes;
    int64_t begin, end;            /* within the data */
    bool is_claimed;               /* by a weight */
    const struct container *shard; /* under an index: what holds its data and its shape */
} tensor;

typedef struct note {
    const char *key, *value;
} note;

typedef struct container {
    int descriptor;
    int64_t data_at;
    char *header; /* names and notes point into it */
    name_list tensors, notes;
    name_list sizes;          /* every shape's int64_t, never sorted */
    struct container *shards; /* of an index */
    int shard_count;
} container;

/* Close it even if these fail. */
nmm_status open_container(const char *path, container *c);
nmm_status open_index(const char *path, container *c);
void close_container(container *c);
/* The range must lie within the tensor. */
nmm_status read_tensor(const container *c, const tensor *t, size_t offset, size_t bytes, void *to);

static inline size_t tensor_bytes(const tensor *t) { return (size_t)(t->end - t->begin); }
static inline const int64_t *shape_of(const container *c, const tensor *t) {
    return t->axes ? (const int64_t *)(t->shard ? t->shard : c)->sizes.items + t->shape_at : NULL;
}

/* The steps of opening one. */
nmm_status open_regular_file(const char *path, container *c, int64_t *bytes);
nmm_status read_header_text(container *c, int64_t offset, uint64_t length);
nmm_status add_within_limit(name_list *list, const void *item, const char *what);
/* Fills the lists from the header's JSON, and sorts them. */
nmm_status parse_header(container *c, size_t bytes);

#endif
