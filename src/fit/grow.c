/* Growing a tree, always by the split that saves the most time. */
#include "fit/grow.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/sort.h"
#include "fit/costs.h"

#define FEWEST_IN_LEAF 40
#define THRESHOLDS 12 /* tried for each feature */
/* A leaf's costs lean on its parent's samples, which count for this many of its own. */
#define INHERITED_WEIGHT 10.0
/* A leaf has a cost of its own for each config that comes this close to the best there. */
#define CONTENDER_RATIO 1.1
#define LEAST_SPLIT_GAIN 0.2 /* less loss is taken for noise */

typedef struct branch {
    sample_set samples;
    int depth;
    evidence *evidence; /* for each entry */
    tree_node leaf;     /* the branch, if it is not split */
    double loss;
} branch;

typedef struct split {
    int feature;
    double threshold, gain;
} split;

/* As tree_choose() would, with `costs` for each entry. */
static double loss_at(const tree *t, const cost *costs, const sample *s) {
    double least = INFINITY, loss = 0;
    for (const option *o = s->options; o < s->options + s->count; o++) {
        double estimate =
            cost_of(&costs[o->entry], o->terms) * (t->entries[o->entry].kept ? 1 : SPARE_HANDICAP);
        if (estimate < least) least = estimate, loss = o->loss;
    }
    return loss;
}

static branch fit_branch(const tree *t, const branch *parent, sample_set samples) {
    branch b = {.samples = samples,
                .depth = parent ? parent->depth + 1 : 0,
                .evidence = temporary((size_t)t->entry_count, sizeof(evidence)),
                .leaf.feature = LEAF};
    bool contends[MAX_CONFIGS] = {0};
    for (int i = 0; i < samples.count; i++) {
        const sample *s = samples.items[i];
        const option *fastest = best_kept(t, s);
        double best = fastest ? fastest->microseconds : 0;
        for (const option *o = s->options; o < s->options + s->count; o++) {
            if (!t->entries[o->entry].kept) continue;
            add_option(&b.evidence[o->entry], s, o);
            contends[o->entry] |= o->microseconds <= CONTENDER_RATIO * best;
        }
    }
    cost costs[MAX_CONFIGS];
    for (int i = 0; i < t->entry_count; i++) {
        costs[i] = t->entries[i].cost;
        if (parent && t->entries[i].kept)
            add_evidence(&b.evidence[i], &parent->evidence[i], INHERITED_WEIGHT);
        if (!contends[i] || b.leaf.pick_count == MAX_PICKS) continue;
        solve_cost(&b.evidence[i], &costs[i]);
        b.leaf.picks[b.leaf.pick_count++] = costs[i];
    }
    for (int i = 0; i < samples.count; i++) b.loss += loss_at(t, costs, samples.items[i]);
    return b;
}

static sample_set side_of(sample_set all, split at, bool above) {
    sample_set side = empty_set(all.count);
    for (int i = 0; i < all.count; i++)
        if ((feature_value(at.feature, all.items[i]->extent) > at.threshold) == above)
            side.items[side.count++] = all.items[i];
    return side;
}

static double gain_of(const tree *t, const branch *b, split at) {
    void *mark = temporary_mark();
    sample_set low = side_of(b->samples, at, false), high = side_of(b->samples, at, true);
    double gain = low.count < FEWEST_IN_LEAF || high.count < FEWEST_IN_LEAF
                      ? 0
                      : b->loss - fit_branch(t, b, low).loss - fit_branch(t, b, high).loss;
    temporary_release(mark);
    return gain;
}

/* The number with the fewest digits from `low` up to, but not including, `high`. */
static double round_between(double low, double high) {
    char text[32];
    for (int digits = 1; digits < 15; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, sqrt(low * high));
        double rounded = strtod(text, NULL);
        if (rounded >= low && rounded < high) return rounded;
    }
    return low;
}

static split best_split(const tree *t, const branch *b) {
    split best = {0};
    int count = b->depth < MAX_TREE_DEPTH ? b->samples.count : 0;
    double *values = temporary((size_t)count, sizeof *values);
    for (int feature = 0; feature < FEATURES; feature++) {
        for (int i = 0; i < count; i++)
            values[i] = feature_value(feature, b->samples.items[i]->extent);
        sort_doubles(values, count);
        for (int i = 1, next = 1; i < count; i++) {
            if (i < next || values[i] == values[i - 1]) continue;
            next = i + count / THRESHOLDS;
            /* M is always the end of a bucket, which reads better than a number between two. */
            split at = {
                feature,
                feature == FEATURE_m ? values[i - 1] : round_between(values[i - 1], values[i]), 0};
            at.gain = gain_of(t, b, at);
            if (at.gain > best.gain) best = at;
        }
    }
    return best;
}

static void grow(sample_set samples, int most_leaves, tree *t) {
    branch *branches = temporary(COUNT_OF(t->nodes), sizeof *branches);
    split *splits = temporary(COUNT_OF(t->nodes), sizeof *splits);
    branches[0] = fit_branch(t, NULL, samples);
    splits[0] = best_split(t, branches);
    t->nodes[t->node_count++] = branches[0].leaf;
    for (int leaves = 1; leaves < most_leaves; leaves++) {
        int parent = 0;
        for (int i = 0; i < t->node_count; i++)
            if (splits[i].gain > splits[parent].gain) parent = i;
        split at = splits[parent];
        if (at.gain < LEAST_SPLIT_GAIN) break;
        splits[parent].gain = 0;
        t->nodes[parent] = (tree_node){.feature = at.feature,
                                       .threshold = at.threshold,
                                       .at_most = t->node_count,
                                       .above = t->node_count + 1};
        for (int above = 0; above < 2; above++) {
            int child = t->node_count++;
            branches[child] =
                fit_branch(t, &branches[parent], side_of(branches[parent].samples, at, above));
            splits[child] = best_split(t, &branches[child]);
            t->nodes[child] = branches[child].leaf;
        }
    }
}

double fit_tree(const dataset *d, sample_set samples, fit_rules rules, tree *t) {
    const sweep_setup *setup = d->setup;
    *t = (tree){.processors = setup->processors,
                .flags = setup->flags,
                .of_stacks = setup->of_stacks,
                .scheme_count = d->scheme_count};
    memcpy(t->model, setup->model, sizeof t->model);
    snprintf(t->arch, sizeof t->arch, "%s", *setup->arch ? setup->arch : "any");
    for (int i = 0; i < d->scheme_count; i++)
        snprintf(t->schemes[i], NMM_NAME_BYTES, "%s", d->schemes[i]);
    void *mark = temporary_mark();
    fit_entries(d, samples, t);
    double lost = prune_entries(samples, rules, t);
    grow(samples, rules.most_leaves, t);
    temporary_release(mark);
    return lost;
}
