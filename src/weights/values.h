/* Checks of the values in a weight's parts. Each waits for the stream. */
#ifndef NMM_WEIGHTS_VALUES_H
#define NMM_WEIGHTS_VALUES_H

#include "weights/quantize.h"

/* Refuses the first byte of `v` that has (byte & mask) >= limit, with `rule` as the reason. */
nmm_status check_bytes_below(scratch *s, const char *name, const view *v, int mask, int limit,
                             const char *rule);
nmm_status check_finite(scratch *s, const char *name, const view *v);
/* Refuses the codes of a job that packs, unless they are 2:4. */
nmm_status check_sparse(scratch *s, weight_job job);
/* They must be finite, and small enough for every kernel of the layout. */
nmm_status check_scales(scratch *s, const layout *l, const char *name, const view *scales);
/* Those that the quantizer chose must also fit their dtype. */
nmm_status check_chosen_scales(scratch *s, const layout *l, const quantizer *q, const view *scales);

#endif
