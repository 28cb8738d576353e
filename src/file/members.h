/* The tensors that hold a weight: the members of nmm_plain. */
#ifndef NMM_FILE_MEMBERS_H
#define NMM_FILE_MEMBERS_H

#include "file/file.h"

typedef struct member {
    const char *suffix; /* of its tensor's name, with the dot */
    size_t array_at;    /* in nmm_plain */
    bool is_matrix;     /* else one row or one column is stored as a vector */
    size_t flag_at;     /* in nmm_format, where the scheme does not tell whether a weight has it */
} member;

/* The last has no suffix. */
extern const member members[];
#define CODES (&members[0])
#define SCALES (&members[1])
#define EACH_MEMBER(m)                                                                             \
    for (const member *m = members; m->suffix; m++) // NOLINT(bugprone-macro-parentheses)

/* Of `length` bytes, such as "codes". NULL if there is none. */
const member *member_named(const char *name, size_t length);

static inline nmm_array *array_in(nmm_plain *plain, const member *m) {
    return (nmm_array *)((char *)plain + m->array_at);
}
static inline int32_t *flag_in(nmm_format *format, const member *m) {
    return (int32_t *)((char *)format + m->flag_at);
}

static inline nmm_status member_is_missing(const member *m) {
    return REFUSE("its member \"%s\" is missing", m->suffix + 1);
}

/* NULL if the file lacks it. */
tensor *tensor_of(const nmm_file *file, const char *weight, const member *m);
/* Completes a weight's entry, given its name. Its tensors must be just those that it needs. */
nmm_status describe_weight(nmm_file *file, const char *scheme, int64_t n, int64_t k,
                           nmm_file_entry *e);

#endif
