#include "tune/choose.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "core/check.h"
#include "core/context.h"
#include "format/format.h"
#include "tune/forest.h"
#include "tune/winners.h"

const nmm_plan_options default_plan_options;

/* The caller frees the list. */
static nmm_status list_for_bucket(nmm_context *context, problem *p, config_list **list) {
    *list = malloc(sizeof **list);
    if (!*list) return NO_MEMORY("a list of configs");
    (*list)->count = 0;
    p->m = m_bucket(p->m);
    context->backend->list_configs(context, p, *list);
    return NMM_OK;
}

static nmm_status find_named(const problem *p, const config_list *list, const char *name,
                             choice *chosen) {
    for (int i = 0; i < list->count; i++) {
        if (strcasecmp(list->items[i].name, name) != 0) continue;
        *chosen = (choice){list->items[i], "named by the caller"};
        return NMM_OK;
    }
    char scheme[NMM_NAME_BYTES];
    format_name(&p->format, scheme);
    return REFUSE("config: \"%.64s\" is not one for %s on this device; one that is: %s", name,
                  scheme, list->items[0].name);
}

static void choose_untimed(nmm_context *context, const problem *p, const config_list *list,
                           const tree *t, choice *chosen) {
    if (!t) {
        *chosen = (choice){list->items[context->backend->default_config(context, p, list)],
                           "the back end's rule for this shape"};
        return;
    }
    int at = (has_fixed_order(p) ? tree_choose_among_few : tree_choose)(t, extent_of(t, context, p),
                                                                        list->items, list->count);
    chosen->config = list->items[at];
    (void)snprintf(chosen->reason, sizeof chosen->reason,
                   "the %.24s tree for %.16s, fitted on %.60s", t->schemes[0], t->arch,
                   *t->model ? t->model : "an unnamed device");
}

static bool choose_winner(nmm_context *context, const problem *p, const config_list *list,
                          choice *chosen) {
    winner w;
    if (!find_winner(context, p, &w)) return false;
    for (int i = 0; i < list->count; i++) {
        if (strcmp(list->items[i].name, w.config) != 0) continue;
        chosen->config = list->items[i];
        (void)snprintf(chosen->reason, sizeof chosen->reason,
                       "measured at M=%" PRId64 ": the fastest of %d (%.2f us)%s", w.m, w.rivals,
                       w.microseconds, isinf(w.met.seconds) ? "" : " when time ran out");
        return true;
    }
    return false;
}

void rank_configs(nmm_context *context, const problem *p, config_list *ranked) {
    problem bucket = *p;
    bucket.m = m_bucket(p->m);
    ranked->count = 0;
    context->backend->list_configs(context, &bucket, ranked);
    if (!ranked->count) return;
    choice first;
    const tree *t = nearest_tree(context, &bucket, ranked);
    choose_untimed(context, &bucket, ranked, t, &first);
    if (t) tree_rank(t, extent_of(t, context, p), ranked->items, ranked->count);
    for (int i = 0, suited = 0; i < ranked->count; i++) {
        config c = ranked->items[i];
        bool is_first = !strcmp(c.name, first.config.name);
        if (!c.suits_m && !is_first) continue;
        int to = is_first ? 0 : suited;
        memmove(ranked->items + to + 1, ranked->items + to, (size_t)(i - to) * sizeof c);
        ranked->items[to] = c;
        ranked->items[to].suits_m = true;
        suited++;
    }
}

nmm_status choose_config(nmm_context *context, const problem *p, const nmm_plan_options *options,
                         choice *chosen) {
    problem bucket = *p;
    config_list *list;
    TRY(list_for_bucket(context, &bucket, &list));
    nmm_status status = NMM_OK;
    if (!list->count && operation_has(p->operation, NMM_QUANTIZE_X_FP8))
        status = FAIL(NMM_UNAVAILABLE, "quantize_x: fp8 needs Ada, Hopper or sm_120; use int8");
    else if (!list->count)
        status = FAIL(NMM_UNAVAILABLE, "no config of this scheme fits the device");
    else if (options->config) status = find_named(p, list, options->config, chosen);
    else if (!choose_winner(context, &bucket, list, chosen))
        choose_untimed(context, &bucket, list, nearest_tree(context, &bucket, list), chosen);
    free(list);
    return status;
}

nmm_status nmm_list_configs(nmm_context *context, const nmm_problem *problem,
                            const nmm_plan_options *options, char (*names)[NMM_NAME_BYTES],
                            int64_t capacity, int64_t *count) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(problem);
    CHECK_GIVEN(count);
    if (capacity > 0) CHECK_GIVEN(names);
    struct problem p;
    config_list *list;
    TRY(check_problem(problem, options ? options : &default_plan_options, &p));
    TRY(list_for_bucket(context, &p, &list));
    *count = 0;
    for (int i = 0; i < list->count; i++) {
        if (!list->items[i].suits_m) continue;
        if (*count < capacity) memcpy(names[*count], list->items[i].name, NMM_NAME_BYTES);
        ++*count;
    }
    free(list);
    return NMM_OK;
}

nmm_status nmm_estimate_time(nmm_context *context, const nmm_problem *problem,
                             double *microseconds) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(problem);
    CHECK_GIVEN(microseconds);
    struct problem p;
    TRY(check_problem(problem, &default_plan_options, &p));
    config_list *list;
    struct problem bucket = p;
    TRY(list_for_bucket(context, &bucket, &list));
    const tree *t = nearest_tree(context, &bucket, list);
    if (t) {
        choice chosen;
        choose_untimed(context, &bucket, list, t, &chosen);
        *microseconds = tree_estimate(t, extent_of(t, context, &p), &chosen.config);
    }
    free(list);
    return t ? NMM_OK : FAIL(NMM_UNAVAILABLE, "no tree knows the configs of this device");
}
