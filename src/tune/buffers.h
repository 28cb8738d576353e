/* The device memory of a measurement. Large operands are a few random rows, repeated on the device,
 * so that they cost no time to make and their product is known everywhere. */
#ifndef NMM_TUNE_BUFFERS_H
#define NMM_TUNE_BUFFERS_H

#include "core/context.h"

/* It only grows, and loses its contents when it does. */
typedef struct buffer {
    uint8_t *data;
    size_t bytes;
} buffer;

enum {
    WEIGHTS,
    CODES,
    SCALES,
    ZEROS,
    ROW_SCALES,
    SUPER_SCALES,
    TABLE,
    PERM,
    X,
    Y,
    WORKSPACE,
    BY_ROLE,
    BUFFERS = BY_ROLE + ROLES
};

/* All its work is on the default stream. */
typedef struct buffers {
    nmm_context *device;
    int64_t cache_bytes; /* of the last level; 0 if unknown */
    buffer of[BUFFERS];
    /* Copies of one weight lie in of[WEIGHTS], more than twice the last-level cache in all. */
    size_t weight_stride;
    int weight_copies, next_copy;
} buffers;

size_t row_pitch(const nmm_array *a);
nmm_status reserve_buffer(buffers *b, int which, size_t bytes);
/* Fills a buffer with `rows` rows, repeating those of a host array whose row_stride is set. */
nmm_status repeat_rows(buffers *b, int which, const nmm_array *period, int64_t rows,
                       nmm_array *placed);
/* Makes the copies of a weight, whose rows repeat those of `period`. It takes no x_scale. A
 * stack's experts are all alike. */
nmm_status load_packed_weight(buffers *b, const nmm_format *format, const nmm_plain *period);
nmm_status load_dense_weight(buffers *b, const nmm_array *period, int64_t n);
/* The copy that has gone unread for longest. */
void *next_weight(buffers *b);
void free_buffers(buffers *b);

#endif
