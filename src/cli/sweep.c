#include "cli/precompile.h"
#include "cli/report.h"
#include "cli/sweep_log.h"

#define PROGRESS_SECONDS 2.0

typedef struct sweep {
    settings *settings;
    double started;
    sweep_log log;
    bench_item *items; /* those left to measure; each weight's shapes are adjacent */
    int count, resumed;
} sweep;

static nmm_status add_item(sweep *w, nmm_context *device, const char *scheme, shape size) {
    bench_item *item = &w->items[w->count];
    *item = (bench_item){.scheme = scheme, .size = size};
    TRY(problem_at(w->settings, scheme, size, &item->problem));
    TRY(list_candidates(w->settings, device, &item->problem, true, &item->configs));
    if (!item->configs.count) return NMM_OK;
    if (log_covers(&w->log, item)) w->resumed++;
    else w->count++;
    return NMM_OK;
}

/* Schemes take turns, so that a run that is cut short leaves each as much. Shards share out the
 * layers, since a weight takes longer to load than an X. */
static nmm_status list_items(sweep *w, nmm_context *device) {
    const settings *s = w->settings;
    const shape *shapes = s->shapes.items, *end = shapes + s->shapes.count;
    w->items = temporary((size_t)s->scheme_count * (size_t)s->shapes.count, sizeof(bench_item));
    int layers = 0;
    for (const shape *layer = shapes; layer < end; layer++) {
        const shape *first = shapes;
        while (!same_layer(*first, *layer)) first++;
        if (first != layer || (s->shards && layers++ % s->shards != s->shard)) continue;
        for (int scheme = 0; scheme < s->scheme_count; scheme++)
            for (const shape *size = layer; size < end; size++)
                if (same_layer(*size, *layer)) TRY(add_item(w, device, s->schemes[scheme], *size));
    }
    if (w->count || w->resumed || s->shards) return NMM_OK;
    return REFUSE("no config that suits these shapes matches \"%s\"", s->config);
}

static void print_progress(const sweep *w, const contest *c, int done, double seconds) {
    const bench_item *item = &w->items[done - 1];
    sort_runners(c->runners, c->count);
    printf("%d of %d, about %.0f s left; %s " SHAPE_FORMAT, done, w->count,
           seconds / done * (w->count - done), item->scheme, SHAPE_PARTS(item->size));
    if (c->runners[0].kernel)
        printf(": %s, %.2f us", c->runners[0].config.name, c->runners[0].microseconds);
    printf("\n");
}

static nmm_status measure_items(sweep *w, contest *c) {
    double limit = w->settings->seconds, began = seconds_now(), shown = began;
    int done = 0, times = 0;
    while (done < w->count && (limit == 0 || seconds_now() < w->started + limit)) {
        TRY(run_contest(c, &w->items[done], quick_race));
        TRY(log_add(&w->log, &w->items[done++], c->runners));
        times += c->count;
        if (seconds_now() < shown + PROGRESS_SECONDS) continue;
        shown = seconds_now();
        print_progress(w, c, done, shown - began);
    }
    printf("added %d products, with %d times, to %s in %.1f s\n", done, times, w->log.path,
           seconds_now() - began);
    if (done < w->count)
        printf("time is up; the same command goes on with the other %d\n", w->count - done);
    return c->failures ? WRONG("%d measurements failed", c->failures) : NMM_OK;
}

static nmm_status sweep_on(sweep *w, nmm_context *device) {
    fill_defaults(w->settings, device);
    if (count_stacks(w->settings) % w->settings->shapes.count)
        return REFUSE("some shapes are stacks of experts, and some are not; sweep them apart");
    TRY(log_open(&w->log, w->settings, device));
    TRY(list_items(w, device));
    printf("%d products to measure; %d are in the file already\n", w->count, w->resumed);
    if (!w->count) return NMM_OK;
    TRY(precompile(w->settings, device, w->items, w->count));
    contest c;
    contest_open(&c, device, plan_flags(w->settings));
    nmm_status status = measure_items(w, &c);
    contest_close(&c);
    return status;
}

static nmm_status run_sweep(settings *s) {
    if (!s->csv) return REFUSE("sweep needs a file for its results: --csv FILE");
    if (wants_best(s)) return REFUSE("sweep times every config; nibblemm tune finds the best");
    if (!s->config) s->config = "all";
    sweep w = {.settings = s, .started = seconds_now()};
    nmm_context *device = NULL;
    nmm_status status = open_named_device(s, &device);
    if (status == NMM_OK) status = sweep_on(&w, device);
    status = log_close(&w.log, status);
    nmm_context_destroy(device);
    return status;
}

const command sweep_command = {
    .name = "sweep",
    .summary = "time every config over many shapes, for fit",
    .description =
        "Checks and times every config that suits each shape, with a cold cache, and adds the\n"
        "times to the --csv file as it goes. The same command resumes a run that was cut\n"
        "short.\n\n"
        "--seconds limits the whole run, compiling included. --config takes a pattern such as\n"
        "'wgmma-*', or '!*-k4' for all others. Give each --shard a file of its own.\n",
    .flags = SHARED_FLAGS | FLAG_SAMPLE | FLAG_SEED | FLAG_SHARD | FLAG_SECONDS | FLAG_FEATURES |
             FLAG_TIMEOUT | FLAG_EXPERTS,
    .run = run_sweep};
