/* From measurements to a tree. */
#ifndef NMM_FIT_GROW_H
#define NMM_FIT_GROW_H

#include "fit/dataset.h"

typedef struct fit_rules {
    double tolerance; /* the share of time that pruning may lose, in geometric mean */
    int most_configs, most_leaves;
} fit_rules;

/* NULL if no kept config was measured there. */
const option *best_kept(const tree *t, const sample *s);
/* Marks as kept the few entries that cover the samples. Returns the share of time that is lost. */
double prune_entries(sample_set samples, fit_rules rules, tree *t);
/* Fits all of `t`, and returns what pruning lost. There is at least one sample. */
double fit_tree(const dataset *d, sample_set samples, fit_rules rules, tree *t);

#endif
