/* Fitting a config's cost: least squares of the relative error, with no negative weight. */
#ifndef NMM_FIT_COSTS_H
#define NMM_FIT_COSTS_H

#include "fit/dataset.h"

/* The normal equations of one config, over some samples. */
typedef struct evidence {
    double products[TERMS][TERMS]; /* the lower triangle */
    double sums[TERMS];
    double weight;
} evidence;

void add_option(evidence *e, const sample *s, const option *o);
/* Adds all of `other`, scaled to count for `weight` samples. */
void add_evidence(evidence *e, const evidence *other, double weight);
/* Returns the sum of the squared errors. */
double solve_cost(const evidence *e, cost *c);

/* Gives the tree an entry for each config, in the dataset's order, and each option its terms. */
void fit_entries(const dataset *d, sample_set samples, tree *t);

#endif
