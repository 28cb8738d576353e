#include "cli/bench_results.h"

#include <inttypes.h>

#include "cli/measure.h"
#include "format/format.h"

/* Of the H100 SXM: a fit to a kernel that only reads, and the best rates of any known product. */
#define H100_LATENCY_US 1.65
#define H100_BYTES_PER_US 3.23e6
#define H100_16_BIT_OPS_PER_US 816e6
#define H100_8_BIT_OPS_PER_US 1665e6

const column bench_columns[BENCH_COLUMNS] = {{"scheme", "scheme", -14},
                                             {"M", "M", 5},
                                             {"N", "N", 6},
                                             {"K", "K", 6},
                                             {"config", "config", -31},
                                             {"us", "us", 9},
                                             {"TB/s", "tb_per_s", 6},
                                             {"TOP/s", "top_per_s", 8},
                                             {"floor%", "percent_of_floor", 6},
                                             {"dense us", "dense_us", 9},
                                             {"speedup", "speedup", 7},
                                             {"+pass us", "us_with_pass", 9},
                                             {"speedup", "speedup_with_pass", 7},
                                             {"", "status", -1},
                                             EXPERTS_COLUMN};

static double operations(const nmm_problem *p) {
    return 2 * (double)p->max_m * (double)p->format.n * (double)p->format.k;
}

double bytes_moved(const nmm_problem *whole, uint32_t flags) {
    nmm_problem p = without_pass(whole, flags);
    nmm_format_info info;
    if (nmm_format_describe(&p.format, &info) != NMM_OK) return NAN;
    const nmm_plain *w = &info.plain;
    const nmm_array *members[] = {&w->codes, &w->scales, &w->zeros, &w->super_scales};
    int64_t weight = 0;
    for (int i = 0; i < COUNT_OF(members); i++)
        if (members[i]->dtype)
            weight +=
                (int64_t)elements_bytes(members[i]->dtype, members[i]->rows * members[i]->cols);
    /* Half the codes go, and a bit for each weight comes. */
    if (p.format.is_sparse) weight -= p.format.n * p.format.k * (info.bits / 2 - 1) / 8;
    int64_t weights =
        workload_of(&(problem){.layout.experts = p.format.experts, .m = p.max_m}).weights;
    return (double)(weights * weight) + (double)(elements_bytes(p.x_dtype, p.max_m * p.format.k) +
                                                 elements_bytes(p.y_dtype, p.max_m * p.format.n));
}

double floor_microseconds(const nmm_device_info *device, const nmm_problem *whole, uint32_t flags) {
    if (!strstr(device->model, "H100 80GB HBM3") || strstr(device->model, "MIG")) return NAN;
    double rate =
        x_codes_under(&whole->format, flags) ? H100_8_BIT_OPS_PER_US : H100_16_BIT_OPS_PER_US;
    if (whole->format.is_sparse) rate *= 2;
    return fmax(H100_LATENCY_US + bytes_moved(whole, flags) / H100_BYTES_PER_US,
                operations(whole) / rate);
}

void add_bench_row(table *out, const bench_item *item, const char *config_name, timing t) {
    double tera_ops = operations(&item->problem) / t.alone / 1e6;
    table_text(out, item->scheme);
    table_shape(out, item->size);
    table_text(out, config_name);
    table_number(out, t.alone, 2);
    table_number(out, item->bytes / t.alone / 1e6, 3);
    table_number(out, tera_ops, tera_ops < 10 ? 3 : 1);
    table_number(out, 100 * item->floor / t.alone, 0);
    table_number(out, item->dense, 2);
    table_number(out, item->dense / t.alone, 2);
    table_number(out, t.with_pass, 2);
    table_number(out, item->dense / t.with_pass, 2);
    table_text(out, isnan(t.alone) ? "failed" : "ok");
    table_experts(out, item->size);
}

/* Over the items whose M is `m`, or all of them if it is 0. */
static void add_means(table *out, const bench_item *items, int count, int64_t m) {
    enum { FIGURES = 5 };
    double logs[FIGURES] = {0};
    int shapes = 0;
    for (const bench_item *item = items; item < items + count; item++) {
        if (m && item->size.m != m) continue;
        timing t = item->best;
        double figures[FIGURES] = {t.alone, 100 * item->floor / t.alone, item->dense / t.alone,
                                   t.with_pass, item->dense / t.with_pass};
        for (int i = 0; i < FIGURES; i++) logs[i] += log(figures[i]);
        shapes++;
    }
    char rows[24] = "all";
    if (m) snprintf(rows, sizeof rows, "%" PRId64, m);
    table_text(out, items->scheme);
    table_text(out, rows);
    table_number(out, shapes, 0);
    for (int i = 0; i < FIGURES; i++) table_number(out, exp(logs[i] / shapes), i == 1 ? 0 : 2);
}

/* The least M above `m`, or 0. */
static int64_t next_m(const shape_list *shapes, int64_t m) {
    int64_t next = 0;
    for (int i = 0; i < shapes->count; i++)
        if (shapes->items[i].m > m && (!next || shapes->items[i].m < next))
            next = shapes->items[i].m;
    return next;
}

void print_means(const settings *s, const bench_item *items) {
    static const column columns[] = {{"scheme", "", -14}, {"M", "", 5},      {"shapes", "", 6},
                                     {"us", "", 9},       {"floor%", "", 6}, {"speedup", "", 7},
                                     {"+pass us", "", 9}, {"speedup", "", 7}};
    const shape_list *shapes = &s->shapes;
    table out = {.columns = columns, .column_count = COUNT_OF(columns)};
    if (shapes->count < 2 || table_open(&out) != NMM_OK) return;
    int distinct = 0;
    for (int64_t m = next_m(shapes, 0); m; m = next_m(shapes, m)) distinct++;
    bool by_m = distinct > 1 && distinct < shapes->count;
    printf("\ngeometric means%s\n",
           items->configs.count > 1 ? ", of the fastest config at each shape" : "");
    table_print_titles(&out);
    for (int i = 0; i < s->scheme_count; i++, items += shapes->count) {
        for (int64_t m = next_m(shapes, 0); m && by_m; m = next_m(shapes, m))
            add_means(&out, items, shapes->count, m);
        add_means(&out, items, shapes->count, 0);
    }
    table_close(&out, false);
}

void print_choice_losses(const settings *s, const bench_item *items) {
    printf("\nthe library's own choice, behind the best\n");
    for (int i = 0; i < s->scheme_count; i++, items += s->shapes.count) {
        double logs = 0, worst = 1;
        for (const bench_item *item = items; item < items + s->shapes.count; item++) {
            logs += log(item->choice_over_best);
            worst = fmax(worst, item->choice_over_best);
        }
        printf("%-14s %.1f%% as a geometric mean, %.1f%% at worst\n", items->scheme,
               100 * expm1(logs / s->shapes.count), 100 * (worst - 1));
    }
}
