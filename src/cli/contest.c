#include "cli/contest.h"

#include "cli/measure.h"
#include "core/check.h"
#include "support/watchdog.h"

#define MOST_REPORTS 40
#define RACE_PATIENCE 3

/* The watchdog reads it from its own thread, or from a signal's handler. */
static char place[LABEL_BYTES], label[2 * LABEL_BYTES];

static void watch_config(const char *name) {
    watch_end();
    if (!name) return;
    snprintf(label, sizeof label, "%s %s", place, name);
    watch_begin(label, 1);
}

void contest_open(contest *c, nmm_context *device, uint32_t flags) {
    *c = (contest){.flags = flags, .runners = temporary(MAX_CONFIGS, sizeof(runner))};
    c->fixture = new_timing_fixture(device);
    c->fixture.watch = watch_config;
}

nmm_status run_contest(contest *c, const bench_item *item, race_rules rules) {
    nmm_problem alone = without_pass(&item->problem, c->flags);
    problem p;
    TRY(check_problem(&alone, &(nmm_plan_options){.flags = c->flags}, &p));
    p = probed_problem(&p);
    snprintf(place, sizeof place, "%s " SHAPE_FORMAT, item->scheme, SHAPE_PARTS(item->size));
    release_runners(c->runners, c->count);
    c->count = item->configs.count;
    for (int i = 0; i < c->count; i++) {
        c->runners[i] = (runner){.config = item->configs.items[i]};
        TRY(compile_runner(c->fixture.buffers.device, &p, &c->runners[i]));
    }
    TRY(probe_load(&c->probe, &c->fixture, &p));
    TRY(check_runners(&c->fixture, c->runners, c->count, 0));
    for (const runner *r = c->runners; r < c->runners + c->count; r++)
        if (!r->kernel && ++c->failures <= MOST_REPORTS)
            printf("FAILED %s %s\n  %s\n", place, r->config.name, r->fault);
    watch_begin(place, RACE_PATIENCE);
    nmm_status status = race(&c->fixture, c->runners, c->count, rules);
    watch_end();
    return status;
}

nmm_status find_best(contest *c, const bench_item *item, config *best, double *choice_over_best) {
    TRY(run_contest(c, item, quick_race));
    TRY(race_finalists(&c->fixture, c->runners, c->count, 0));
    *best = c->runners[0].config;
    const runner *choice = c->runners;
    while (strcmp(choice->config.name, item->configs.items[item->configs.chosen].name) != 0)
        choice++;
    *choice_over_best = choice->kernel ? 1 : NAN;
    if (choice == c->runners || !choice->kernel) return NMM_OK;
    runner pair[] = {c->runners[0], *choice};
    TRY(race(&c->fixture, pair, COUNT_OF(pair),
             (race_rules){.rounds = 5, .batch_microseconds = 400}));
    *choice_over_best = fmax(pair[1].microseconds / pair[0].microseconds, 1);
    return NMM_OK;
}

void contest_close(contest *c) {
    release_runners(c->runners, c->count);
    probe_free(&c->probe);
    free_buffers(&c->fixture.buffers);
}
