#include "cli/contest.h"
#include "cli/measure.h"
#include "cli/precompile.h"
#include "cli/report.h"
#include "core/check.h"
#include "fit/sweep_file.h"
#include "format/format.h"

typedef struct bench {
    const settings *settings;
    table *out;
    timing_fixture fixture;
    contest contest;
    baseline *baseline;
    bench_item *items; /* each scheme's shapes in turn */
    int failures;
} bench;

static nmm_status measure(bench *b, const ref_weight *period, nmm_problem wanted,
                          const config *chosen, double *microseconds) {
    problem p;
    TRY(check_problem(&wanted, &(nmm_plan_options){.flags = plan_flags(b->settings)}, &p));
    TRY(measure_product(&b->fixture, period, &p, chosen, microseconds));
    b->failures += isnan(*microseconds) != 0;
    return NMM_OK;
}

static nmm_status bench_all(bench *b, bench_item *item) {
    race_rules rules = quick_race;
    rules.drop_beyond = 0;
    TRY(run_contest(&b->contest, item, rules));
    for (int i = 0; i < item->configs.count; i++) {
        const runner *r = &b->contest.runners[i];
        timing t = {r->kernel ? r->microseconds : NAN, NAN};
        add_bench_row(b->out, item, r->config.name, t);
        item->best.alone = fmin(item->best.alone, t.alone);
    }
    return NMM_OK;
}

static nmm_status bench_one(bench *b, const ref_weight *period, bench_item *item) {
    config chosen = item->configs.items[0];
    item->choice_over_best = 1;
    if (item->configs.count > 1)
        TRY(find_best(&b->contest, item, &chosen, &item->choice_over_best));
    uint32_t flags = plan_flags(b->settings);
    TRY(measure(b, period, without_pass(&item->problem, flags), &chosen, &item->best.alone));
    item->best.with_pass = item->best.alone;
    if (has_pass(&item->problem, flags) && !isnan(item->best.alone))
        TRY(measure(b, period, item->problem, &chosen, &item->best.with_pass));
    add_bench_row(b->out, item, chosen.name, item->best);
    return NMM_OK;
}

static nmm_status time_dense_layer(bench *b, shape layer) {
    const shape_list *shapes = &b->settings->shapes;
    generator g = {0};
    nmm_array period = random_floats(&g, baseline_dtype(b->baseline), smaller(layer.n, X_PERIOD),
                                     layer.k, ANY_VALUES);
    TRY(load_dense_weight(&b->fixture.buffers, &period, layer.n));
    for (int i = 0; i < shapes->count; i++) {
        if (!same_layer(shapes->items[i], layer)) continue;
        double time;
        TRY(measure_baseline(&b->fixture.buffers, b->baseline, shapes->items[i], &time));
        for (int scheme = 0; scheme < b->settings->scheme_count; scheme++)
            b->items[scheme * shapes->count + i].dense = time;
    }
    return NMM_OK;
}

/* All the shapes that share the weight of shape `first`. */
static nmm_status bench_layer(bench *b, int first) {
    const settings *s = b->settings;
    shape layer = s->shapes.items[first];
    if (b->baseline && !layer.experts && time_dense_layer(b, layer) != NMM_OK)
        printf("no dense baseline for this layer: %s\n", nmm_last_error());
    bench_item *items = b->items;
    for (int scheme = 0; scheme < s->scheme_count; scheme++, items += s->shapes.count) {
        void *mark = temporary_mark();
        ref_weight period = {0};
        for (bench_item *item = items + first; item < items + s->shapes.count; item++) {
            if (!same_layer(item->size, layer)) continue;
            if (item->configs.count > 1 && !wants_best(s)) {
                TRY(bench_all(b, item));
                continue;
            }
            if (!period.format.n) {
                nmm_format format = item->problem.format;
                format.n = smaller(format.n, WEIGHT_PERIOD);
                period = random_weight(&(generator){(uint64_t)scheme}, &format, ANY_VALUES);
                TRY(load_reference_weight(&b->fixture.buffers, &period, layer.n));
            }
            TRY(bench_one(b, &period, item));
        }
        temporary_release(mark);
    }
    return NMM_OK;
}

static nmm_status bench_layers(bench *b) {
    const shape_list *shapes = &b->settings->shapes;
    table_print_titles(b->out);
    for (int i = 0; i < shapes->count; i++) {
        int first = 0;
        while (!same_layer(shapes->items[first], shapes->items[i])) first++;
        void *mark = temporary_mark();
        if (first == i) TRY(bench_layer(b, i));
        temporary_release(mark);
    }
    print_means(b->settings, b->items);
    if (wants_best(b->settings)) print_choice_losses(b->settings, b->items);
    b->failures += b->contest.failures;
    return b->failures ? WRONG("%d measurements failed", b->failures) : NMM_OK;
}

/* As if the winner had been named by --config. */
static nmm_status list_swept_best(const settings *s, nmm_context *device, const sweep_rows *swept,
                                  bench_item *item) {
    const sweep_row *best = fastest_row(rows_at(swept, item->scheme, item->size));
    if (!best)
        return REFUSE("%s has no time for %s at " SHAPE_FORMAT, s->best_of, item->scheme,
                      SHAPE_PARTS(item->size));
    settings named = *s;
    named.config = best->config->name;
    return list_candidates(&named, device, &item->problem, false, &item->configs);
}

static nmm_status run_on(settings *s, nmm_context *device, table *out) {
    sweep_rows swept = {0};
    if (s->best_of && s->config) return REFUSE("give --best-of or --config, not both");
    if (s->best_of) TRY(load_sweep(s->best_of, &swept));
    fill_defaults(s, device);
    int count = s->scheme_count * s->shapes.count;
    bench b = {.settings = s,
               .out = out,
               .fixture = new_timing_fixture(device),
               .items = temporary((size_t)count, sizeof(bench_item))};
    for (int i = 0; i < count; i++) {
        bench_item *item = &b.items[i];
        *item = (bench_item){.scheme = s->schemes[i / s->shapes.count],
                             .size = s->shapes.items[i % s->shapes.count],
                             .dense = NAN,
                             .best = {NAN, NAN}};
        TRY(problem_at(s, item->scheme, item->size, &item->problem));
        if (s->best_of) TRY(list_swept_best(s, device, &swept, item));
        else TRY(list_candidates(s, device, &item->problem, false, &item->configs));
        item->bytes = bytes_moved(&item->problem, plan_flags(s));
        item->floor = floor_microseconds(&device->device, &item->problem, plan_flags(s));
    }
    TRY(precompile(s, device, b.items, count));
    bool wants_baseline = !(s->given & FLAG_NO_BASELINE) && count_stacks(s) < s->shapes.count;
    if (wants_baseline) b.baseline = open_baseline(device);
    printf("checking and timing %d products, in %s; dense baseline: ", count, dtype_name(s->dtype));
    if (b.baseline)
        printf("%s, in %s\n", baseline_name(b.baseline), dtype_name(baseline_dtype(b.baseline)));
    else if (!wants_baseline) printf("none\n");
    else printf("none, as %s was not found\n", is_gpu(device) ? "cuBLAS" : "a BLAS");
    contest_open(&b.contest, device, plan_flags(s));
    nmm_status status = bench_layers(&b);
    contest_close(&b.contest);
    close_baseline(b.baseline);
    free_buffers(&b.fixture.buffers);
    return status;
}

static nmm_status run_bench(settings *s) {
    return run_report(s, bench_columns, BENCH_COLUMNS, run_on);
}

const command bench_command = {
    .name = "bench",
    .summary = "check products, then time them beside a dense baseline",
    .description =
        "Checks each product against the reference, then times it over copies of the weight\n"
        "that do not fit in the cache. \"us\" is the product alone, with X already quantized;\n"
        "\"+pass\" adds the pass that rotates and quantizes X. Speed-ups are over cuBLAS in\n"
        "bf16, or over a BLAS in fp32, timed in the same run.\n\n"
        "--config takes a config's name; best, for the fastest that suits each shape; all, for\n"
        "a row for each of those; or a pattern such as 'wgmma-m128-*'. By default the library\n"
        "chooses, for six common schemes, on a 4096x4096 weight with M of 1, 16 and 256.\n",
    .flags = SHARED_FLAGS | FLAG_TREES | FLAG_FEATURES | FLAG_EXPERTS | FLAG_NO_BASELINE |
             FLAG_TIMEOUT | FLAG_BEST_OF | FLAG_SAMPLE | FLAG_SEED,
    .run = run_bench};
