#include "base/store.h"
#include "cli/report.h"

static const column columns[] = {{"scheme", "scheme", -16},
                                 {"M", "M", 6},
                                 {"N", "N", 6},
                                 {"K", "K", 6},
                                 {"config", "config", -31},
                                 {"seconds", "seconds", 7},
                                 {"why", "reason", -1},
                                 EXPERTS_COLUMN};

static nmm_status tune_shapes(settings *s, nmm_context *device, table *out) {
    if (!device->cache_dir)
        return REFUSE("there is no cache to keep the winners in; set NIBBLEMM_CACHE_DIR");
    fill_defaults(s, device);
    nmm_plan_options options = {
        .flags = plan_flags(s),
        .effort = s->given & FLAG_EXHAUSTIVE ? NMM_EXHAUSTIVE : NMM_MEASURE,
        .tuning_seconds = s->given & FLAG_SECONDS && s->seconds == 0 ? INFINITY : s->seconds};
    if (!store_is_writable(device->cache_dir, WINNERS_SHELF))
        return FAIL(NMM_IO_FAILED, "cannot write to the cache at %s: %m", device->cache_dir);
    for (int i = 0; i < s->scheme_count * s->shapes.count; i++) {
        const char *scheme = s->schemes[i / s->shapes.count];
        shape size = s->shapes.items[i % s->shapes.count];
        nmm_problem wanted;
        nmm_plan_info info;
        double started = seconds_now();
        TRY(problem_at(s, scheme, size, &wanted));
        TRY(nmm_tune(device, &wanted, &options, NULL, &info));
        if (!i) table_print_titles(out);
        table_text(out, scheme);
        table_shape(out, size);
        table_text(out, info.config);
        table_number(out, seconds_now() - started, 2);
        table_text(out, info.reason);
        table_experts(out, size);
    }
    return NMM_OK;
}

static nmm_status run_tune(settings *s) {
    if (!s->shapes.count) return REFUSE("tune needs the shapes to measure: --shape or --shapes");
    return run_report(s, columns, COUNT_OF(columns), tune_shapes);
}

const command tune_command = {
    .name = "tune",
    .summary = "measure the best config for each shape, and remember it",
    .description =
        "Checks and times the most promising configs for each scheme and shape, and keeps the\n"
        "winner in the cache, where every later process finds it. A shape that has one is not\n"
        "timed again.\n\n"
        "--seconds limits each shape; 0 lifts the limit. It is 2.5, or none with --exhaustive.\n",
    .flags = (SHARED_FLAGS & ~FLAG_CONFIG) | FLAG_TREES | FLAG_EXHAUSTIVE | FLAG_SECONDS |
             FLAG_FEATURES | FLAG_EXPERTS,
    .run = run_tune};
