#include "tune/tree.h"

#define FEATURE_NAME(name, formula) #name,
const char *const feature_names[FEATURES] = {TREE_FEATURES(FEATURE_NAME)};

#define FORMULA(name, formula) (formula),

double feature_value(int feature, extent size) {
    double m = size.m, n = size.n, k = size.k, sms = size.sms;
    return (const double[]){TREE_FEATURES(FORMULA)}[feature];
}

void cost_terms(extent size, const config *c, int residents, double terms[TERMS]) {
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

/* Configs compare by tier, and then by cost. */
typedef struct standing {
    enum { PICKED, KEPT, SPARE, UNKNOWN } tier;
    double microseconds;
} standing;

static bool is_ahead(standing a, standing b) {
    return a.tier != b.tier ? a.tier < b.tier : a.microseconds < b.microseconds;
}

static standing standing_of(const tree *t, const tree_node *leaf, extent size, const config *c) {
    const tree_entry *e = t->entries, *end = e + t->entry_count;
    while (e < end && strcmp(e->name, c->name) != 0) e++;
    if (e == end) return (standing){UNKNOWN, 0};
    double terms[TERMS];
    cost_terms(size, c, e->residents, terms);
    for (const cost *pick = leaf->picks; pick < leaf->picks + leaf->pick_count; pick++)
        if (pick->entry == e - t->entries) return (standing){PICKED, cost_of(pick, terms)};
    return (standing){e->kept ? KEPT : SPARE, cost_of(&e->cost, terms)};
}

int tree_choose(const tree *t, extent size, const config *configs, int count) {
    const tree_node *leaf = find_leaf(t, size);
    standing lead = {UNKNOWN, 0};
    int chosen = -1;
    for (int i = 0; i < count; i++) {
        if (!configs[i].suits_m) continue;
        standing s = standing_of(t, leaf, size, &configs[i]);
        if (is_ahead(s, lead)) lead = s, chosen = i;
    }
    return chosen;
}

void tree_rank(const tree *t, extent size, config *configs, int count) {
    static const tree_node no_picks;
    standing standings[MAX_CONFIGS];
    for (int i = 0; i < count; i++) {
        config c = configs[i];
        standing s = standing_of(t, &no_picks, size, &c);
        if (s.tier == SPARE) s.tier = KEPT;
        int at = i;
        for (; at > 0 && is_ahead(s, standings[at - 1]); at--) {
            standings[at] = standings[at - 1];
            configs[at] = configs[at - 1];
        }
        standings[at] = s;
        configs[at] = c;
    }
}
