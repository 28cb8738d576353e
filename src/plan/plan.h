/* A plan is a kernel for each bucket of M in its range. */
#ifndef NMM_PLAN_PLAN_H
#define NMM_PLAN_PLAN_H

#include "tune/choose.h"

typedef struct plan_step {
    int64_t last_m; /* it serves the M above the previous step's, up to this */
    choice choice;
    kernel *kernel;
} plan_step;

struct nmm_plan {
    nmm_context *context;
    problem problem;
    int64_t min_m;
    size_t workspace_bytes;
    int steps;
    plan_step step[];
};

/* For a checked problem, and M from `min_m` to p->m. */
nmm_status plan_create(nmm_context *context, const problem *p, int64_t min_m,
                       const nmm_plan_options *options, nmm_plan **plan);

/* The plans that nmm_linear has made. */
typedef struct plan_cache plan_cache;
nmm_status plan_cache_create(plan_cache **cache);
void plan_cache_destroy(plan_cache *cache);

/* nmm_linear, or a product of a mixture of experts. Its first has the terms of the gate. */
typedef struct mixture_part {
    const gate_terms *gate;
} mixture_part;

nmm_status run_linear(nmm_context *context, const nmm_call *call, const nmm_plan_options *options,
                      const mixture_part *part);

#endif
