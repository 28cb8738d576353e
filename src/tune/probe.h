/* A few random rows of W and of X on the host, with their product as the CPU's generic code gives
 * it. Repeated, they make operands of any size whose every output is known. */
#ifndef NMM_TUNE_PROBE_H
#define NMM_TUNE_PROBE_H

#include "core/memory.h"
#include "tune/timing_fixture.h"

/* Primes, so that a kernel that reads the wrong tile gets other values. */
#define PROBE_X_ROWS 7
#define PROBE_W_ROWS 61

typedef struct probe_output {
    float value, slack; /* by which it may stray */
} probe_output;

typedef struct probe {
    scratch memory;
    problem problem; /* whose weight the fixture holds */
    nmm_plain weight;
    nmm_array x;
    nmm_array by_role[ROLES]; /* those that the problem needs, with all their columns */
    probe_output outputs[PROBE_X_ROWS][PROBE_W_ROWS]; /* Y repeats these */
} probe;

/* What is measured in a problem's place. The same configs apply to both. */
problem probed_problem(const problem *p);
/* Fills a fixture for a probed_problem(), and becomes its referee. It starts from zero, or from its
 * last call for that fixture, and keeps the weight if only M has changed. */
nmm_status probe_load(probe *made, timing_fixture *t, const problem *p);
void probe_free(probe *made);

#endif
