#include "fit/costs.h"

#define RIDGE 1e-5 /* some terms are equal over some samples */
#define MOST_RESIDENTS 4

/* Those that are tried. An H100 places clusters of four on about 120 of its 132 SMs. */
static const double reaches[] = {1, 0.92};

/* A config's cost matters most where it is close to winning. */
void add_option(evidence *e, const sample *s, const option *o) {
    double closeness = s->best / o->microseconds, weight = closeness * closeness, x[TERMS];
    for (int i = 0; i < TERMS; i++) x[i] = o->terms[i] / o->microseconds;
    for (int i = 0; i < TERMS; i++) {
        for (int j = 0; j <= i; j++) e->products[i][j] += weight * x[i] * x[j];
        e->sums[i] += weight * x[i];
    }
    e->weight += weight;
}

void add_evidence(evidence *e, const evidence *other, double weight) {
    if (other->weight == 0) return;
    double scale = weight / other->weight;
    for (int i = 0; i < TERMS; i++) {
        for (int j = 0; j <= i; j++) e->products[i][j] += scale * other->products[i][j];
        e->sums[i] += scale * other->sums[i];
    }
    e->weight += weight;
}

/* By Cholesky's method, over the terms in `used`, which ascend. */
static void solve_for(const evidence *e, const int *used, int count, double *x) {
    double root[TERMS][TERMS];
    for (int i = 0; i < count; i++) {
        for (int j = 0; j <= i; j++) {
            double sum = e->products[used[i]][used[j]] * (i == j ? 1 + RIDGE : 1);
            for (int k = 0; k < j; k++) sum -= root[i][k] * root[j][k];
            root[i][j] = i == j ? sqrt(sum) : sum / root[j][j];
        }
        x[i] = e->sums[used[i]];
        for (int k = 0; k < i; k++) x[i] -= root[i][k] * x[k];
        x[i] /= root[i][i];
    }
    for (int i = count; i-- > 0;) {
        for (int k = i + 1; k < count; k++) x[i] -= root[k][i] * x[k];
        x[i] /= root[i][i];
    }
}

/* Drops the term that pulls most below zero, until none does. */
double solve_cost(const evidence *e, cost *c) {
    int used[TERMS] = {0}, count = 0;
    double x[TERMS];
    for (int i = 0; i < TERMS; i++)
        if (e->products[i][i] > 0) used[count++] = i;
    for (;;) {
        solve_for(e, used, count, x);
        int worst = -1;
        double pull = 0;
        for (int i = 0; i < count; i++) {
            double share = isnan(x[i]) ? -INFINITY : x[i] * e->sums[used[i]];
            if (share < pull) pull = share, worst = i;
        }
        if (worst < 0) break;
        count--;
        memmove(used + worst, used + worst + 1, (size_t)(count - worst) * sizeof *used);
    }
    double errors = e->weight;
    memset(c->weights, 0, sizeof c->weights);
    for (int i = 0; i < count; i++) {
        c->weights[used[i]] = (float)x[i];
        errors -= x[i] * e->sums[used[i]];
    }
    return errors;
}

/* With no `tried`, by each entry's own occupancy. */
static void set_terms(const dataset *d, sample_set samples, const tree *t, const occupancy *tried) {
    for (int i = 0; i < samples.count; i++) {
        const sample *s = samples.items[i];
        for (option *o = s->options; o < s->options + s->count; o++)
            cost_terms(s->extent, &d->configs[o->entry],
                       tried ? *tried : t->entries[o->entry].occupancy, o->terms);
    }
}

/* Each config's entry at one reach, with the residents that fit best, and its errors. */
static void fit_at_reach(const dataset *d, sample_set samples, double reach, tree_entry *entries,
                         double *least) {
    for (int residents = 1; residents <= MOST_RESIDENTS; residents++) {
        void *mark = temporary_mark();
        occupancy tried = {residents, reach};
        evidence *all = temporary((size_t)d->config_count, sizeof *all);
        set_terms(d, samples, NULL, &tried);
        for (int i = 0; i < samples.count; i++) {
            const sample *s = samples.items[i];
            for (int j = 0; j < s->count; j++)
                add_option(&all[s->options[j].entry], s, &s->options[j]);
        }
        for (int i = 0; i < d->config_count; i++) {
            tree_entry e = {.occupancy = tried, .cost.entry = i};
            double errors = solve_cost(&all[i], &e.cost);
            if (residents > 1 && errors >= least[i]) continue;
            /* With no name, a config that these samples never ran is unknown to the tree. */
            if (all[i].weight > 0) memcpy(e.name, d->configs[i].name, sizeof e.name);
            entries[i] = e;
            least[i] = errors;
        }
        temporary_release(mark);
    }
}

/* Few shapes lie between two reaches, so the configs that split K alike decide on theirs together.
 */
void fit_entries(const dataset *d, sample_set samples, tree *t) {
    tree_entry *entries = temporary(MAX_CONFIGS, sizeof *entries);
    double errors[MAX_CONFIGS] = {0}, least[MAX_CONFIGS] = {0};
    t->entry_count = d->config_count;
    for (int r = 0; r < COUNT_OF(reaches); r++) {
        fit_at_reach(d, samples, reaches[r], entries, errors);
        for (int i = 0; i < d->config_count; i++) {
            double shared = 0;
            for (int j = 0; j < d->config_count; j++)
                if (d->configs[j].split_k == d->configs[i].split_k) shared += errors[j];
            if (!r || shared < least[i]) t->entries[i] = entries[i], least[i] = shared;
        }
    }
    set_terms(d, samples, t, NULL);
}
