#include "cli/measure.h"
#include "cli/precompile.h"
#include "cli/report.h"
#include "core/format.h"

/* How many of the configs that looked fastest are timed again, in earnest. */
#define FINALISTS 3

typedef struct bench {
    const settings *settings;
    table *out;
    stage stage;
    baseline *baseline;
    bench_item *items; /* each scheme's shapes in turn */
    int failures;
} bench;

/* A config that is wrong, or does not compile, gets NaN and lets the run go on. */
static nmm_status measure(bench *b, const workload *w, const char *config_name, bool brief,
                          double *microseconds) {
    nmm_status status = measure_product(&b->stage, w, config_name, brief, microseconds);
    if (status != WRONG_RESULT && status != NMM_COMPILE_FAILED) return status;
    b->failures++;
    *microseconds = NAN;
    return NMM_OK;
}

/* The index of the least time that is not NaN, or -1. */
static int fastest(const double *times, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!isnan(times[i]) && (best < 0 || times[i] < times[best])) best = i;
    return best;
}

/* The least of many noisy times flatters, so the winner's is a fresh one. */
static nmm_status find_best(bench *b, const workload *w, bench_item *item, int *winner) {
    const candidates *c = &item->configs;
    double first_times[MAX_CONFIGS];
    for (int i = 0; i < c->count; i++) TRY(measure(b, w, c->names[i], true, &first_times[i]));
    for (int round = 0; round < FINALISTS; round++) {
        int finalist = fastest(first_times, c->count);
        if (finalist < 0) break;
        double time;
        first_times[finalist] = NAN;
        TRY(measure(b, w, c->names[finalist], false, &time));
        if (isnan(time) || time >= item->best.alone) continue;
        item->best.alone = time;
        *winner = finalist;
    }
    return NMM_OK;
}

static nmm_status sweep(bench *b, const workload *w, bench_item *item) {
    for (int i = 0; i < item->configs.count; i++) {
        timing t = {NAN, NAN};
        TRY(measure(b, w, item->configs.names[i], true, &t.alone));
        add_bench_row(b->out, item, item->configs.names[i], t);
        item->best.alone = fmin(item->best.alone, t.alone);
    }
    return NMM_OK;
}

static nmm_status bench_one(bench *b, const ref_weight *period, bench_item *item) {
    const settings *s = b->settings;
    workload w = {
        .scheme = item->scheme, .problem = without_pass(&item->problem), .flags = plan_flags(s)};
    TRY(prepare_workload(&b->stage, period, &w));
    int winner = 0;
    if (item->configs.count == 1)
        TRY(measure(b, &w, item->configs.names[0], false, &item->best.alone));
    else if (wants_best(s)) TRY(find_best(b, &w, item, &winner));
    else return sweep(b, &w, item);

    item->best.with_pass = item->best.alone;
    if (has_pass(&item->problem) && !isnan(item->best.alone)) {
        w.problem = item->problem;
        TRY(prepare_workload(&b->stage, period, &w));
        TRY(measure(b, &w, item->configs.names[winner], false, &item->best.with_pass));
    }
    add_bench_row(b->out, item, item->configs.names[winner], item->best);
    return NMM_OK;
}

static bool same_layer(shape a, shape b) { return a.n == b.n && a.k == b.k; }

static nmm_status time_dense_layer(bench *b, shape layer) {
    const shape_list *shapes = &b->settings->shapes;
    generator g = {0};
    nmm_array period = random_floats(&g, baseline_dtype(b->baseline), smaller(layer.n, X_PERIOD),
                                     layer.k, ANY_VALUES);
    TRY(stage_dense_weight(&b->stage, &period, layer.n));
    for (int i = 0; i < shapes->count; i++) {
        if (!same_layer(shapes->items[i], layer)) continue;
        double time;
        TRY(measure_baseline(&b->stage, b->baseline, shapes->items[i], &time));
        for (int scheme = 0; scheme < b->settings->scheme_count; scheme++)
            b->items[scheme * shapes->count + i].dense = time;
    }
    return NMM_OK;
}

/* All the shapes that share the weight of shape `first`. */
static nmm_status bench_layer(bench *b, int first) {
    const settings *s = b->settings;
    shape layer = s->shapes.items[first];
    if (b->baseline && time_dense_layer(b, layer) != NMM_OK)
        printf("no dense baseline for this layer: %s\n", nmm_last_error());
    bench_item *items = b->items;
    for (int scheme = 0; scheme < s->scheme_count; scheme++, items += s->shapes.count) {
        void *mark = temporary_mark();
        nmm_format format = items[first].problem.format;
        format.n = smaller(format.n, WEIGHT_PERIOD);
        generator g = {(uint64_t)scheme};
        ref_weight period = random_weight(&g, &format, ANY_VALUES);
        TRY(stage_weight(&b->stage, &period, layer.n));
        for (int i = first; i < s->shapes.count; i++)
            if (same_layer(items[i].size, layer)) TRY(bench_one(b, &period, &items[i]));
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
    return b->failures ? WRONG("%d measurements failed", b->failures) : NMM_OK;
}

static nmm_status run_on(settings *s, nmm_context *device, table *out) {
    fill_defaults(s, device);
    int count = s->scheme_count * s->shapes.count;
    bench b = {.settings = s,
               .out = out,
               .stage.device = device,
               .items = temporary((size_t)count, sizeof(bench_item))};
    TRY(nmm_context_describe(device, &b.stage.info));
    for (int i = 0; i < count; i++) {
        bench_item *item = &b.items[i];
        *item = (bench_item){.scheme = s->schemes[i / s->shapes.count],
                             .size = s->shapes.items[i % s->shapes.count],
                             .dense = NAN,
                             .best = {NAN, NAN}};
        TRY(problem_at(s, item->scheme, item->size, &item->problem));
        TRY(list_candidates(s, device, &item->problem, &item->configs));
        item->floor = floor_microseconds(&b.stage.info, &item->problem);
    }
    TRY(precompile(s, device, b.items, count));
    if (!(s->given & FLAG_NO_BASELINE)) b.baseline = open_baseline(device);
    printf("checking and timing %d products, in %s; dense baseline: ", count, dtype_name(s->dtype));
    if (b.baseline)
        printf("%s, in %s\n", baseline_name(b.baseline), dtype_name(baseline_dtype(b.baseline)));
    else if (s->given & FLAG_NO_BASELINE) printf("none\n");
    else printf("none, as %s was not found\n", is_gpu(device) ? "cuBLAS" : "a BLAS");
    nmm_status status = bench_layers(&b);
    close_baseline(b.baseline);
    stage_close(&b.stage);
    return status;
}

static nmm_status run_bench(settings *s) {
    return run_report(s, bench_columns, BENCH_COLUMNS, run_on);
}

const command bench_command = {
    .name = "bench",
    .summary = "check products, then time them beside a dense baseline",
    .description =
        "Checks each product against the reference, then times it over copies of the weight that\n"
        "do not fit in the cache. \"us\" is the product alone, with X already quantized; "
        "\"+pass\"\n"
        "adds the pass that rotates and quantizes X. Speed-ups are over cuBLAS in bf16, or over a\n"
        "BLAS in fp32, timed in the same run.\n\n"
        "--config takes a config's name; best, for the fastest that suits each shape; all, for a\n"
        "row for each of those; or a pattern such as 'wgmma-m128-*'. By default the library\n"
        "chooses, for six common schemes, on a 4096x4096 weight with M of 1, 16 and 256.\n",
    .flags = SHARED_FLAGS | FLAG_OVERLAP | FLAG_FAST_ACCUMULATION | FLAG_NO_BASELINE | FLAG_TIMEOUT,
    .run = run_bench};
