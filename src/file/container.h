/* A safetensors file, whatever its tensors mean. */
#ifndef NMM_FILE_CONTAINER_H
#define NMM_FILE_CONTAINER_H

#include "file/names.h"

#define MAX_HEADER_BYTES 100000000 /* the format's own limit */
#define MAX_HEADER_ITEMS (1 << 20) /* of tensors, and of keys in the metadata */
#define MAX_AXES 64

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
    int64_t begin, end; /* within the data */
    bool is_claimed;    /* by a weight */
} tensor;

typedef struct note {
    const char *key, *value;
} note;

typedef struct container {
    int descriptor;
    int64_t data_at;
    char *header; /* names and notes point into it */
    name_list tensors, notes;
    name_list sizes; /* every shape's int64_t, never sorted */
} container;

/* Close it even if this fails. */
nmm_status open_container(const char *path, container *c);
void close_container(container *c);
/* The range must lie within the tensor. */
nmm_status read_tensor(const container *c, const tensor *t, size_t offset, size_t bytes, void *to);

static inline size_t tensor_bytes(const tensor *t) { return (size_t)(t->end - t->begin); }
static inline const int64_t *shape_of(const container *c, const tensor *t) {
    return t->axes ? (const int64_t *)c->sizes.items + t->shape_at : NULL;
}

/* Fills the lists from the header's JSON, and sorts them. */
nmm_status parse_header(container *c, size_t bytes);

#endif
