/* The dense product that bench compares with, from a library that is opened if it is present. */
#ifndef NMM_CLI_BASELINE_H
#define NMM_CLI_BASELINE_H

#include "verify/tester.h"

typedef struct baseline baseline;

/* cuBLAS for a GPU, or a BLAS for the CPU. NULL if there is none. It stays loaded. */
baseline *open_baseline(nmm_context *device);
const char *baseline_name(const baseline *b);
/* Of all three matrices. */
nmm_dtype baseline_dtype(const baseline *b);
/* Y = X * W^T, all contiguous. On a GPU the device's CUDA context is current, and the first call is
 * outside any capture. */
nmm_status baseline_run(baseline *b, shape size, const void *x, const void *w, void *y,
                        void *stream);
void close_baseline(baseline *b);

#endif
