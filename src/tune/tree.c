#include "tune/tree.h"

#define NAME(name, formula) #name,
const char *const feature_names[FEATURES] = {TREE_FEATURES(NAME)};
const char *const term_names[TERMS] = {COST_TERMS(NAME)};

extent extent_at(const problem *p, int processors) {
    workload w = workload_of(p);
    return (extent){w.mean_m,
                    (double)(w.weights * p->format.n),
                    (double)p->format.k,
                    processors,
                    (double)w.weights,
                    w.spread};
}

#define FORMULA(name, formula) (formula),

double feature_value(int feature, extent size) {
    double m = size.m, n = size.n, k = size.k, sms = size.sms;
    return (const double[]){TREE_FEATURES(FORMULA)}[feature];
}

void cost_terms(extent size, const config *c, occupancy o, double terms[TERMS]) {
    double residents = o.residents, reach = o.reach, experts = size.experts, spread = size.spread;
    double m = size.m, n = size.n, k = size.k, sms = size.sms;
    double tile_m = c->tile_m, tile_n = c->tile_n, tile_k = c->tile_k, split_k = c->split_k;
#define DEFINE_FACT(name, formula) double name = (formula);
    COST_FACTS(DEFINE_FACT)
    const double values[] = {COST_TERMS(FORMULA)};
    memcpy(terms, values, sizeof values);
}

double cost_of(const cost *c, const double terms[TERMS]) {
    double sum = 0;
    for (int i = 0; i < TERMS; i++) sum += c->weights[i] * terms[i];
    return sum;
}

static const tree_node *find_leaf(const tree *t, extent size) {
    const tree_node *node = t->nodes;
    while (node->feature != LEAF)
        node = &t->nodes[feature_value(node->feature, size) <= node->threshold ? node->at_most
                                                                               : node->above];
    return node;
}

/* Infinite for a config that the tree does not know. */
static double estimate(const tree *t, const tree_node *leaf, extent size, const config *c,
                       double spare_handicap) {
    const tree_entry *e = t->entries, *end = e + t->entry_count;
    while (e < end && strcmp(e->name, c->name) != 0) e++;
    if (e == end) return INFINITY;
    double terms[TERMS];
    cost_terms(size, c, e->occupancy, terms);
    for (const cost *pick = leaf->picks; pick < leaf->picks + leaf->pick_count; pick++)
        if (pick->entry == e->cost.entry) return cost_of(pick, terms);
    return cost_of(&e->cost, terms) * (e->kept ? 1 : spare_handicap);
}

static int choose(const tree *t, extent size, const config *configs, int count,
                  double spare_handicap) {
    const tree_node *leaf = find_leaf(t, size);
    double least = INFINITY;
    int chosen = -1;
    for (int i = 0; i < count; i++) {
        if (!configs[i].suits_m) continue;
        double microseconds = estimate(t, leaf, size, &configs[i], spare_handicap);
        if (microseconds < least) least = microseconds, chosen = i;
    }
    return chosen;
}

double tree_estimate(const tree *t, extent size, const config *c) {
    return estimate(t, find_leaf(t, size), size, c, 1);
}

int tree_choose(const tree *t, extent size, const config *configs, int count) {
    return choose(t, size, configs, count, SPARE_HANDICAP);
}

int tree_choose_among_few(const tree *t, extent size, const config *configs, int count) {
    return choose(t, size, configs, count, 1);
}

void tree_rank(const tree *t, extent size, config *configs, int count) {
    const tree_node *leaf = find_leaf(t, size);
    double estimates[MAX_CONFIGS];
    for (int i = 0; i < count; i++) {
        config c = configs[i];
        double microseconds = estimate(t, leaf, size, &c, 1);
        int at = i;
        for (; at > 0 && microseconds < estimates[at - 1]; at--) {
            estimates[at] = estimates[at - 1];
            configs[at] = configs[at - 1];
        }
        estimates[at] = microseconds;
        configs[at] = c;
    }
}
