/* A decision tree that picks a config with no timing. The best config jumps with each wave of
 * tiles, which no few thresholds can follow. So a leaf holds several configs, each with a cost that
 * is linear in waves and the like, and the cheapest wins. docs/tuning.md describes the file. */
#ifndef NMM_TUNE_TREE_H
#define NMM_TUNE_TREE_H

#include "core/backend.h"

// clang-format off
/* X(name, formula), in the members of an extent. The formulas are also written out as C. */
#define TREE_FEATURES(X) \
    X(m, m) \
    X(n, n) \
    X(k, k) \
    X(strips_per_sm, ceil(n / 64) / sms) \
    X(tiles_per_sm, ceil(m / 128) * ceil(n / 128) / sms) \
    X(weights_per_sm, n * k / sms) \
    X(work_per_sm, m * n * k / sms)

/* These may also use a config's tile_m, tile_n, tile_k and split_k, and its occupancy. */
#define COST_FACTS(X) \
    X(down, (ceil((m + spread) / tile_m) + ceil(fmax(m - spread, 1) / tile_m)) / 2) \
    X(jobs, down * fmax(experts, 1) * ceil(n / fmax(experts, 1) / tile_n) * split_k) \
    X(depth, ceil(k / split_k / tile_k) * tile_k / 1024) \
    X(share, jobs / (sms * reach)) \
    X(load, ceil(share)) \
    X(waves, ceil(share / residents))

#define COST_TERMS(X) \
    X(fixed, 1) \
    X(waves, waves) \
    X(load, load) \
    X(deep_waves, depth * waves) \
    X(deep_load, depth * load) \
    X(deep_three_quarters, depth * fmax(share, 0.75 * load)) \
    X(deep_half, depth * fmax(share, 0.5 * load)) \
    X(deep_share, depth * share) \
    X(weights, n * k / sms / 65536) \
    X(inputs, m * k / sms / 65536) \
    X(outputs, m * n / sms / 65536) \
    X(work, m * n * k / sms / 16777216)
// clang-format on

#define FEATURE_ID(name, formula) FEATURE_##name,
#define TERM_ID(name, formula) TERM_##name,
enum { TREE_FEATURES(FEATURE_ID) FEATURES, LEAF = FEATURES };
enum { COST_TERMS(TERM_ID) TERMS };

#define TREE_VERSION 1
#define MAX_TREE_BYTES ((size_t)1 << 20)
#define MAX_TREE_LINE 1024
#define MAX_TREE_DEPTH 16
#define MAX_LEAVES 32
#define MAX_PICKS 24 /* in a leaf */
#define MAX_RESIDENTS 32
#define MAX_TREE_SCHEMES 16

/* A config that pruning dropped is chosen only where every kept one costs this many times as much.
 * That is rare, but no few dozen configs cover every way in which tiles just fill a wave. */
#define SPARE_HANDICAP 1.2

typedef struct extent {
    double m, n, k, sms;
    double experts, spread; /* of a stack: those that get rows, and the deviation of their `m` */
} extent;

typedef struct occupancy {
    int residents; /* tiles that an SM works on at once */
    double reach;  /* the share of the SMs that it can use; clusters leave some idle */
} occupancy;

/* Microseconds for each term. */
typedef struct cost {
    int entry;
    float weights[TERMS];
} cost;

/* A config that was measured, with its cost over all shapes. */
typedef struct tree_entry {
    char name[NMM_NAME_BYTES];
    bool kept; /* it survived pruning */
    occupancy occupancy;
    cost cost;
} tree_entry;

typedef struct tree_node {
    int feature; /* or LEAF */
    double threshold;
    int at_most, above; /* the children */
    int pick_count;
    cost picks[MAX_PICKS];
} tree_node;

typedef struct tree {
    char model[128], arch[NMM_NAME_BYTES]; /* what it was fitted on */
    int processors;
    uint32_t flags;
    bool of_stacks;
    int scheme_count, entry_count, node_count;
    char schemes[MAX_TREE_SCHEMES][NMM_NAME_BYTES];
    tree_entry entries[MAX_CONFIGS];
    tree_node nodes[2 * MAX_LEAVES - 1]; /* the root first */
} tree;

extern const char *const feature_names[FEATURES], *const term_names[TERMS];

/* A stack stands as one weight with the rows of all its busy experts, and the M of one. */
extent extent_at(const problem *p, int processors);
double feature_value(int feature, extent size);
void cost_terms(extent size, const config *c, occupancy o, double terms[TERMS]);
double cost_of(const cost *c, const double terms[TERMS]);

/* The cheapest config that suits M, by the leaf's cost where it has one. An index in `configs`, or
 * -1 if the tree knows none. */
int tree_choose(const tree *t, extent size, const config *configs, int count);
/* For a list that lacks many of the kept configs, which were the reason to drop the spare ones. */
int tree_choose_among_few(const tree *t, extent size, const config *configs, int count);
double tree_estimate(const tree *t, extent size, const config *c);
/* Puts the most promising first, and those that the tree does not know last. */
void tree_rank(const tree *t, extent size, config *configs, int count);

/* `source` names the text in messages. */
nmm_status parse_tree(const char *source, const char *bytes, size_t count, tree *t);

#endif
