/* The measurements that one tree is fitted to. All of it is in temporary memory. */
#ifndef NMM_FIT_DATASET_H
#define NMM_FIT_DATASET_H

#include "fit/sweep_file.h"
#include "tune/tree.h"

/* One config's time at one shape. */
typedef struct option {
    int entry; /* in the dataset's configs */
    double microseconds;
    double loss;         /* of choosing it */
    double terms[TERMS]; /* fit_entries() sets these */
} option;

typedef struct sample {
    const char *scheme;
    shape size;
    extent extent; /* at the bucket's M, as the library would ask */
    option *options;
    int count;
    double best; /* microseconds */
} sample;

typedef struct dataset {
    const sweep_setup *setup;
    const char *schemes[MAX_TREE_SCHEMES];
    int scheme_count, config_count, sample_count;
    config configs[MAX_CONFIGS];
    int faulty; /* configs that failed at some shape, and so are left out at all */
    sample *samples;
} dataset;

typedef struct sample_set {
    sample **items;
    int count;
} sample_set;

/* Whether one tree can serve both: they differ at most in dtype and in the kernels' digest. */
bool same_device(const sweep_setup *a, const sweep_setup *b);
/* Fills in the rest from `setup` and `schemes`. Repeated measurements are averaged. */
nmm_status gather_dataset(const sweep_rows *rows, dataset *d);
sample_set empty_set(int capacity);

/* What the tree does at a sample: the option that it takes, or NULL if it knows none. */
const option *tree_option(const tree *t, const dataset *d, const sample *s);

#endif
