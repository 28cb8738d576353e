/* Measuring on demand. */
#ifndef NMM_TUNE_TUNE_H
#define NMM_TUNE_TUNE_H

#include "tune/winners.h"

#define DEFAULT_MEASURE_SECONDS 2.5

/* What the options ask for, or else the context. */
static inline demand demand_of(const nmm_context *context, const nmm_plan_options *options) {
    nmm_effort effort = options->effort ? options->effort : context->effort;
    double seconds =
        options->tuning_seconds > 0 ? options->tuning_seconds : context->tuning_seconds;
    if (options->config || effort <= NMM_ESTIMATE) return (demand){NMM_ESTIMATE, INFINITY};
    if (seconds == 0) seconds = effort == NMM_MEASURE ? DEFAULT_MEASURE_SECONDS : INFINITY;
    return (demand){effort, seconds};
}

bool is_capturing(nmm_context *context, void *stream);

/* Makes sure that a winner meets the demand, by measuring at p->m if none does yet. It first waits
 * for `stream`, which is not being captured. */
nmm_status tune(nmm_context *context, const problem *p, demand wanted, void *stream);
/* The same, but a lack of memory or of a compiler is no failure: the tree then chooses. */
nmm_status tune_if_able(nmm_context *context, const problem *p, demand wanted, void *stream);

#endif
