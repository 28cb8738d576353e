/* The one-call product, and the table of plans behind it. */
#include <stdlib.h>
#include <strings.h>

#include "core/check.h"
#include "format/format.h"
#include "plan/plan.h"
#include "tune/tune.h"

#define CHAIN_BITS 10

typedef struct entry {
    struct entry *next;
    bool named; /* its config was the caller's */
    nmm_plan *plan;
    /* When its choice was last reviewed: the context's winner_count, and the hardest demand. */
    atomic_int winners_seen, effort;
    _Atomic double seconds;
} entry;

/* Entries are only ever added, at the head of a chain, so a reader needs no lock. A new winner
 * hides the entry that it replaces, which other threads may still be running. */
struct plan_cache {
    _Atomic(entry *) chains[1 << CHAIN_BITS];
};

nmm_status plan_cache_create(plan_cache **cache) {
    *cache = calloc(1, sizeof **cache);
    return *cache ? NMM_OK : NO_MEMORY("the table of plans");
}

void plan_cache_destroy(plan_cache *cache) {
    for (int i = 0; cache && i < COUNT_OF(cache->chains); i++) {
        for (entry *e = cache->chains[i], *next; e; e = next) {
            next = e->next;
            nmm_plan_destroy(e->plan);
            free(e);
        }
    }
    free(cache);
}

static _Atomic(entry *) *chain_of(plan_cache *cache, const nmm_format *format, int64_t bucket) {
    const uint64_t mixer = 0x9E3779B97F4A7C15U;
    uint64_t hash = ((uint64_t)format->n * mixer + (uint64_t)format->k) * mixer + (uint64_t)bucket;
    return &cache->chains[(hash * mixer + format->family) * mixer >> (64 - CHAIN_BITS)];
}

static bool serves(const entry *e, const problem *wanted, const char *config_name) {
    const problem *p = &e->plan->problem;
    return p->m == wanted->m && problems_equal(p, wanted) && e->named == (config_name != NULL) &&
           (!e->named || !strcasecmp(config_name, e->plan->step[0].choice.config.name));
}

static nmm_status problem_of(const nmm_call *call, const nmm_plan_options *options, problem *p) {
    nmm_problem given = {
        .format = call->weight->format, .x_dtype = call->x.dtype, .y_dtype = call->y.dtype};
    TRY(check_problem(&given, options, p));
    p->m = call->x.rows;
    return check_m("x", call->x.rows, p->format.n);
}

static bool is_current(const nmm_context *context, const entry *e, demand wanted) {
    return e->named || (e->winners_seen == context->winner_count &&
                        meets((demand){(nmm_effort)e->effort, e->seconds}, wanted));
}

static void mark_reviewed(entry *e, int winners_seen, demand met) {
    e->winners_seen = winners_seen;
    if (meets((demand){(nmm_effort)e->effort, e->seconds}, met)) return;
    e->seconds = met.seconds;
    e->effort = (int)met.effort;
}

/* Measures if that is asked for, and adds an entry unless `*found` still has the right config.
 * Threads that race here each add one; the plans are alike, and any of them serves. */
static nmm_status review(nmm_context *context, const nmm_call *call,
                         const nmm_plan_options *options, _Atomic(entry *) *chain, entry **found) {
    problem p;
    TRY(problem_of(call, options, &p));
    demand met = demand_of(context, options);
    if (met.effort > NMM_ESTIMATE && is_capturing(context, call->stream))
        met = (demand){NMM_ESTIMATE, INFINITY};
    TRY(tune_if_able(context, &p, met, call->stream));
    int winners_seen = context->winner_count;
    p.m = m_bucket(p.m);
    nmm_plan *plan;
    TRY(plan_create(context, &p, p.m, options, &plan));
    if (*found &&
        !strcmp(plan->step[0].choice.config.name, (*found)->plan->step[0].choice.config.name)) {
        nmm_plan_destroy(plan);
        mark_reviewed(*found, winners_seen, met);
        return NMM_OK;
    }
    entry *e = malloc(sizeof *e);
    if (!e) {
        nmm_plan_destroy(plan);
        return NO_MEMORY("a plan");
    }
    *e = (entry){.next = atomic_load(chain), .named = options->config != NULL, .plan = plan};
    mark_reviewed(e, winners_seen, met);
    while (!atomic_compare_exchange_weak(chain, &e->next, e)) {
    }
    *found = e;
    return NMM_OK;
}

static bool is_aligned(const nmm_array *x) {
    view v = view_of(x);
    if (x->rows == 1) v.row_stride = 0;
    return view_is_aligned(&v);
}

static size_t workspace_for(const entry *e, const nmm_call *call) {
    return e->plan->context->backend->workspace_bytes(e->plan->step[0].kernel, call->x.rows);
}

/* The caller may have sized its workspace before a new winner came. */
static const entry *fitting_entry(const entry *newest, const nmm_call *call,
                                  const char *config_name) {
    for (const entry *e = newest; e; e = e->next)
        if (serves(e, &newest->plan->problem, config_name) &&
            workspace_for(e, call) <= call->workspace_bytes)
            return e;
    return newest;
}

/* The caller's options, and the flags that the call's operands imply. */
static nmm_status read_options(const nmm_call *call, const nmm_plan_options *given,
                               nmm_plan_options *options) {
    CHECK_GIVEN(call);
    if (!call->weight) return REFUSE("weight is NULL");
    *options = given ? *given : default_plan_options;
    TRY(check_plan_options(options));
    TRY(check_m("x", call->x.rows, 1));
    if (call->x.rows && is_aligned(&call->x)) options->flags |= NMM_ALIGNED_X;
    return add_operand_flags(call, &options->flags);
}

/* For a call with at least one row. */
static nmm_status find_entry(nmm_context *context, const nmm_call *call,
                             const nmm_plan_options *options, entry **found) {
    problem wanted = state_problem(&call->weight->format, call->x.dtype, call->y.dtype,
                                   options->flags, m_bucket(call->x.rows));
    _Atomic(entry *) *chain = chain_of(context->plans, &wanted.format, wanted.m);
    entry *e = atomic_load_explicit(chain, memory_order_acquire);
    while (e && !serves(e, &wanted, options->config)) e = e->next;
    *found = e;
    if (e && is_current(context, e, demand_of(context, options))) return NMM_OK;
    return review(context, call, options, chain, found);
}

nmm_status nmm_linear_workspace(nmm_context *context, const nmm_call *call,
                                const nmm_plan_options *options, size_t *bytes) {
    CHECK_GIVEN(bytes);
    CHECK_GIVEN(context);
    nmm_plan_options all;
    entry *e = NULL;
    TRY(read_options(call, options, &all));
    if (call->x.rows) TRY(find_entry(context, call, &all, &e));
    *bytes = e ? workspace_for(e, call) : 0;
    return NMM_OK;
}

nmm_status run_linear(nmm_context *context, const nmm_call *call, const nmm_plan_options *options,
                      const mixture_part *part) {
    nmm_plan_options all;
    operands o;
    TRY(read_options(call, options, &all));
    if (!call->x.rows) { /* which needs no kernel */
        problem p;
        TRY(problem_of(call, &all, &p));
        return check_call(context, &p, call, &o);
    }
    entry *e;
    TRY(find_entry(context, call, &all, &e));
    const nmm_plan *plan = (call->workspace ? fitting_entry(e, call, all.config) : e)->plan;
    TRY(check_call(context, &plan->problem, call, &o));
    o.gate = part ? part->gate : NULL;
    if (part) o.place = part->gate ? FIRST_OF_MIXTURE : SECOND_OF_MIXTURE;
    const backend *b = context->backend;
    const kernel *k = plan->step[0].kernel;
    size_t needed = b->workspace_bytes(k, o.x.rows);
    if (call->workspace || !needed) {
        TRY(check_workspace(context, &plan->problem, call, needed, &o));
        return b->launch(context, k, &o);
    }
    void *borrowed;
    TRY(b->borrow(context, needed, o.stream, &borrowed));
    o.workspace = borrowed;
    nmm_status status = b->launch(context, k, &o);
    b->give_back(context, borrowed, o.stream);
    return status;
}

nmm_status nmm_linear(nmm_context *context, const nmm_call *call, const nmm_plan_options *options) {
    CHECK_GIVEN(context);
    return run_linear(context, call, options, NULL);
}
