#ifndef NMM_CORE_ACTIVATIONS_H
#define NMM_CORE_ACTIVATIONS_H

#include "core/backend.h"

/* What a weight asks of floating-point activations. The caller adds the views. */
rows_job activation_steps(const nmm_format *format, const layout *l, const uint8_t *packed);

#endif
