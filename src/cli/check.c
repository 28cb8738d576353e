#include "cli/check_summary.h"
#include "cli/report.h"
#include "format/format.h"

static const column columns[] = {{"", "scheme", 0},  {"", "config", 0},      {"", "x_dtype", 0},
                                 {"", "y_dtype", 0}, {"", "scale_dtype", 0}, {"", "flags", 0},
                                 {"", "cases", 0},   {"", "failures", 0}};

static void save_trials(const suite *run, table *out) {
    out->silent = true;
    for (int i = 0; i < run->trials.count; i++) {
        const trial *t = &run->trials.items[i];
        table_text(out, t->scheme);
        table_text(out, config_of(t));
        table_text(out, t->x_dtype ? dtype_name(t->x_dtype) : "");
        table_text(out, t->y_dtype ? dtype_name(t->y_dtype) : "");
        table_text(out, dtype_name(t->scale_dtype));
        table_number(out, t->flags, 0);
        table_number(out, run->results[i].cases, 0);
        table_number(out, run->results[i].failures, 0);
    }
}

static nmm_status check_shapes(const settings *s, const trial_list *trials) {
    for (int i = 0; i < trials->count; i++) {
        for (const shape *size = s->shapes.items; size < s->shapes.items + s->shapes.count;
             size++) {
            nmm_format format;
            layout unused;
            TRY(parse_rounding_k(trials->items[i].scheme, size->n, size->k, &format));
            TRY(format_layout(&format, &unused));
        }
    }
    return NMM_OK;
}

static nmm_status check(settings *s, nmm_context *device, table *out) {
    double started = seconds_now();
    cover_options options = {.schemes = s->scheme_count ? s->schemes : NULL,
                             .scheme_count = s->scheme_count,
                             .config = s->config,
                             .dtype = s->dtype,
                             .flags = plan_flags(s),
                             .experts = s->experts ? s->experts : count_stacks(s) > 0,
                             .all = s->given & FLAG_ALL,
                             .shard = s->shard,
                             .shards = s->shards};
    suite run = {.device = device,
                 .shapes = s->shapes.items,
                 .shape_count = s->shapes.count,
                 .bare = s->given & FLAG_NO_MARGINS,
                 .log = stdout,
                 .progress = true};
    TRY(plan_cover(device, &options, &run.trials));
    TRY(check_shapes(s, &run.trials));
    printf("checking %d trials on %d threads\n", run.trials.count, host_cores());
    nmm_status status = run_suite(&run);
    if (!run.results) return status; /* it did not start */
    if (status == NMM_OK && !run.total.failures)
        printf("all %d cases passed in %.1f s\n", run.total.cases, seconds_now() - started);
    print_check_summary(s, &run, status);
    TRY(status);
    save_trials(&run, out);
    if (run.total.failures)
        return WRONG("%d of %d cases failed", run.total.failures, run.total.cases);
    return NMM_OK;
}

static nmm_status run_check(settings *s) {
    return run_report(s, columns, COUNT_OF(columns), check);
}

const command check_command = {
    .name = "check",
    .summary = "run configs against the reference: the test for a new machine",
    .description =
        "Runs configs against a plain-C reference, on shapes at the edges of their tiles, and\n"
        "checks quantizing, packing and the other operations on weights. Exits with 1 on a\n"
        "failure. It ends with a few lines to paste into a report.\n\n"
        "By default every config runs at least once, and every scheme with a spread of configs\n"
        "and dtypes. --scheme runs every config of those schemes. --config takes a name, or a\n"
        "pattern such as 'wgmma-m128-*', and runs those configs alone; --config weights runs\n"
        "the operations on weights alone. --shape and --shapes replace the derived shapes.\n"
        "Trials draw features such as --batch-invariant; one that is named goes to them all.\n",
    .flags = SHARED_FLAGS | FLAG_ALL | FLAG_SHARD | FLAG_NO_MARGINS | FLAG_TIMEOUT | FLAG_FEATURES |
             FLAG_EXPERTS,
    .run = run_check};
