/* Checks a product on the stage, then times it. */
#ifndef NMM_CLI_MEASURE_H
#define NMM_CLI_MEASURE_H

#include "cli/baseline.h"
#include "tune/stage.h"

/* Rows that repeat: whole blocks of scales, but no multiple of a tile of 256. */
#define WEIGHT_PERIOD 384
#define X_PERIOD 37

/* A product whose operands are in place, with what it must give. */
typedef struct workload {
    const char *scheme;
    nmm_problem problem;
    uint32_t flags;
    nmm_array x, x_scales;
    expectation expected;
} workload;

/* The same problem with no activation pass: X is already rotated, and already codes. */
nmm_problem without_pass(const nmm_problem *whole);
bool has_pass(const nmm_problem *whole);

/* Puts a weight of `n` rows on the stage. */
nmm_status stage_weight(stage *s, const ref_weight *period, int64_t n);
/* Fills in the rest from `problem` and `flags`. `period` is the weight that is on the stage. */
nmm_status prepare_workload(stage *s, const ref_weight *period, workload *w);
/* A wrong result is printed, and not timed. */
nmm_status measure_product(stage *s, const workload *w, const char *config_name,
                           double *microseconds);
/* The dense weight is on the stage. */
nmm_status measure_baseline(stage *s, baseline *b, shape size, double *microseconds);

#endif
