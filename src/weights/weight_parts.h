/* What the operations on weights share: checking their parts, and the values in them. */
#ifndef NMM_WEIGHTS_WEIGHT_PARTS_H
#define NMM_WEIGHTS_WEIGHT_PARTS_H

#include "core/memory.h"

/* Checks one member of a plain weight against its entry in plain_shapes(). One that the format does
 * not use must be absent; one that it uses may be absent only if it is an output. */
nmm_status check_member(nmm_context *context, const char *name, const nmm_array *given,
                        const nmm_array *shape, bool output, view *v);

/* The last bytes of a packed weight, checked and on the host: table, x_scale, perm, smoothing. */
typedef struct trailer {
    uint8_t *bytes;
    size_t size;
    float *table;
    int32_t *perm;    /* NULL without one */
    float *smoothing; /* likewise */
    float table_magnitude;
} trailer;

/* Reads those members of `given`. */
nmm_status read_trailer(scratch *s, const nmm_format *format, const layout *l,
                        const nmm_plain *given, trailer *t);

/* A job over all the rows of a weight. */
nmm_status check_quantizer(const nmm_format *format, const layout *l);
weight_job whole_weight_job(weight_task task, const layout *l, void *packed);
nmm_status run_job(const scratch *s, const weight_job *job);
/* Gives the job scratch memory for plain scales and zeros. */
nmm_status borrow_scales(scratch *s, weight_job *job);

#endif
