#ifndef NMM_CUDA_OFFLINE_H
#define NMM_CUDA_OFFLINE_H

#include "nibblemm.h"

/* A context that compiles, into its cache, each kernel that the same calls would use on the typical
 * card of options->arch. It needs no GPU: its memory is the host's, operations on weights run on
 * the CPU, and products can be planned but not run. */
nmm_status create_offline_context(const nmm_context_options *options, nmm_context **context);

#endif
