/* How far a tree's picks are behind the best, at shapes that it was not fitted on. */
#ifndef NMM_FIT_REGRET_H
#define NMM_FIT_REGRET_H

#include "fit/grow.h"

#define FAR_BEHIND 1.25

typedef struct verdict {
    bool held_out;
    /* The fitted tree's; and that of a tree that never saw the sample's N and K, or NULL. */
    const option *pick, *blind_pick;
} verdict;

typedef struct regret {
    int count, far_behind; /* over FAR_BEHIND */
    double mean, worst;    /* time over the best time: the geometric mean, and the largest */
    const sample *worst_at;
} regret;

typedef struct fitting {
    const dataset *data;
    tree tree;
    double pruning_loss;
    verdict *verdicts; /* for each sample */
} fitting;

/* Leaves out, and then tests on, the layers of the `held_out` shapes. With none, it fits to all,
 * and tests each layer on a further tree that is fitted to the other three quarters. */
nmm_status fit_and_test(const dataset *d, fit_rules rules, const shape *held_out,
                        int held_out_count, fitting *f);
regret regret_of(const fitting *f, bool blind);

#endif
