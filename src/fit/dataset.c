#include "fit/dataset.h"

#include "core/problem.h"

/* The loss is the time lost as a logarithm, so that every shape counts alike, and its powers, so
 * that one large miss costs more than many small ones. */
#define SQUARE_WEIGHT 8
#define CUBE_WEIGHT 200

bool same_device(const sweep_setup *a, const sweep_setup *b) {
    return !strcmp(a->model, b->model) && !strcmp(a->arch, b->arch) &&
           a->processors == b->processors && a->flags == b->flags && a->of_stacks == b->of_stacks;
}

static bool belongs(const dataset *d, const sweep_row *row) {
    for (int i = 0; i < d->scheme_count; i++)
        if (!strcmp(d->schemes[i], row->scheme)) return same_device(d->setup, row->setup);
    return false;
}

static int find_config(const config *configs, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (!strcmp(configs[i].name, name)) return i;
    return -1;
}

static nmm_status gather_configs(const sweep_rows *rows, dataset *d) {
    bool failed[MAX_CONFIGS] = {0};
    int count = 0;
    for (const sweep_row *row = rows->items; row < rows->items + rows->count; row++) {
        if (!belongs(d, row)) continue;
        int at = find_config(d->configs, count, row->config->name);
        if (at < 0 && count == MAX_CONFIGS)
            return REFUSE("%s has over %d configs", row->scheme, MAX_CONFIGS);
        if (at < 0) d->configs[at = count++] = *row->config;
        d->configs[at].suits_m = true;
        failed[at] |= isnan(row->microseconds) != 0;
    }
    for (int i = 0; i < count; i++)
        if (!failed[i]) d->configs[d->config_count++] = d->configs[i];
    d->faulty = count - d->config_count;
    return NMM_OK;
}

static void score_options(sample *s) {
    s->best = INFINITY;
    for (int i = 0; i < s->count; i++) s->best = fmin(s->best, s->options[i].microseconds);
    for (int i = 0; i < s->count; i++) {
        double lost = log(s->options[i].microseconds / s->best);
        s->options[i].loss = lost * (1 + lost * (SQUARE_WEIGHT + lost * CUBE_WEIGHT));
    }
}

/* `rows` are those of one scheme and shape, in order of their configs' names. */
static void gather_sample(dataset *d, sweep_rows rows) {
    shape size = rows.items->size;
    sample s = {.scheme = rows.items->scheme,
                .size = size,
                .extent = extent_at(&(problem){.format = {size.n, size.k},
                                               .layout.experts = (int)size.experts,
                                               .m = m_bucket(size.m)},
                                    d->setup->processors),
                .options = temporary((size_t)rows.count, sizeof(option))};
    int repeats = 0;
    for (const sweep_row *row = rows.items; row < rows.items + rows.count; row++) {
        int entry =
            belongs(d, row) ? find_config(d->configs, d->config_count, row->config->name) : -1;
        if (entry < 0) continue;
        if (!s.count || s.options[s.count - 1].entry != entry) s.count++, repeats = 0;
        option *o = &s.options[s.count - 1];
        o->entry = entry;
        o->microseconds += (row->microseconds - o->microseconds) / ++repeats;
    }
    score_options(&s);
    if (s.count) d->samples[d->sample_count++] = s;
}

nmm_status gather_dataset(const sweep_rows *rows, dataset *d) {
    TRY(gather_configs(rows, d));
    d->samples = temporary((size_t)rows->count, sizeof *d->samples);
    for (int i = 0; i < rows->count;) {
        sweep_rows same = rows_at(rows, rows->items[i].scheme, rows->items[i].size);
        bool wanted = false;
        for (int j = 0; j < same.count; j++) wanted |= belongs(d, &same.items[j]);
        if (wanted) gather_sample(d, same);
        i += same.count;
    }
    return NMM_OK;
}

sample_set empty_set(int capacity) {
    return (sample_set){(sample **)temporary((size_t)capacity, sizeof(sample *)), 0};
}

const option *tree_option(const tree *t, const dataset *d, const sample *s) {
    config measured[MAX_CONFIGS];
    for (int i = 0; i < s->count; i++) measured[i] = d->configs[s->options[i].entry];
    int chosen = tree_choose(t, s->extent, measured, s->count);
    return chosen < 0 ? NULL : &s->options[chosen];
}
