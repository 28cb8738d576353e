/* The device memory of a benchmark. Large operands are a few random rows, repeated on the device,
 * so that they cost no time to make and the reference knows all of them. */
#ifndef NMM_CLI_STAGE_H
#define NMM_CLI_STAGE_H

#include "verify/tester.h"

/* Whole blocks of scales, but no multiple of a tile of 256. */
#define WEIGHT_PERIOD 384
#define X_PERIOD 37

/* It only grows, and loses its contents when it does. */
typedef struct buffer {
    uint8_t *data;
    size_t bytes;
} buffer;

enum { WEIGHTS, CODES, SCALES, ZEROS, TABLE, X, X_SCALES, Y, WORKSPACE, BUFFERS };

typedef struct stage {
    nmm_context *device;
    nmm_device_info info;
    buffer buffers[BUFFERS];
    /* Copies of one weight lie in buffers[WEIGHTS], more than twice the last-level cache in all. */
    size_t weight_stride;
    int weight_copies, next_copy;
} stage;

nmm_status stage_reserve(stage *s, int which, size_t bytes);
/* Fills a buffer with `rows` rows, repeating those of a contiguous host array. */
nmm_status stage_rows(stage *s, int which, const nmm_array *period, int64_t rows,
                      nmm_array *placed);
/* Makes the copies of a weight of `n` rows. */
nmm_status stage_packed_weight(stage *s, const ref_weight *period, int64_t n);
nmm_status stage_dense_weight(stage *s, const nmm_array *period, int64_t n);
/* The copy that has gone unread for longest. */
void *next_weight(stage *s);
void stage_close(stage *s);

#endif
