/* bench's measurements: the reference is the fixture's referee, and a time is a median. */
#ifndef NMM_CLI_MEASURE_H
#define NMM_CLI_MEASURE_H

#include "cli/baseline.h"
#include "tune/timing_fixture.h"

/* Rows that repeat: whole blocks of scales, but no multiple of a tile of 256. */
#define WEIGHT_PERIOD 384
#define X_PERIOD 37

/* The same problem with no activation pass: X is already rotated, and already codes. */
nmm_problem without_pass(const nmm_problem *whole, uint32_t flags);
bool has_pass(const nmm_problem *whole, uint32_t flags);

/* A weight of `n` rows. */
nmm_status load_reference_weight(buffers *b, const ref_weight *period, int64_t n);
/* `period` is the weight that the fixture holds. A config that is wrong, or does not compile, is
 * printed and gets NaN. */
nmm_status measure_product(timing_fixture *t, const ref_weight *period, const problem *p,
                           const config *chosen, double *microseconds);
/* The buffers hold the dense weight. */
nmm_status measure_baseline(buffers *b, baseline *dense, shape size, double *microseconds);

#endif
