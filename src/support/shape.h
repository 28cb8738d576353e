#ifndef NMM_SUPPORT_SHAPE_H
#define NMM_SUPPORT_SHAPE_H

#include <inttypes.h>
#include <stdbool.h>

typedef struct shape {
    int64_t m, n, k;
    int64_t experts; /* that share the M rows; 0 for one weight */
} shape;

#define SHAPE_FORMAT "%" PRId64 "x%" PRId64 "x%" PRId64
#define SHAPE_PARTS(size) (size).m, (size).n, (size).k

static inline bool same_layer(shape a, shape b) {
    return a.n == b.n && a.k == b.k && a.experts == b.experts;
}

#endif
