#include "fit/grow.h"

#define UNCOVERED_LOSS 10.0 /* of a sample that no kept config suits */
#define SWAP_ROUNDS 2

const option *best_kept(const tree *t, const sample *s) {
    const option *best = NULL;
    for (const option *o = s->options; o < s->options + s->count; o++)
        if (t->entries[o->entry].kept && (!best || o->loss < best->loss)) best = o;
    return best;
}

static double lost_share(const tree *t, sample_set samples) {
    double logs = 0;
    for (int i = 0; i < samples.count; i++) {
        const option *o = best_kept(t, samples.items[i]);
        logs += o ? log(o->microseconds / samples.items[i]->best) : INFINITY;
    }
    return exp(logs / samples.count) - 1;
}

/* False if none would help. */
static bool keep_most_useful(tree *t, sample_set samples) {
    double gains[MAX_CONFIGS] = {0};
    for (int i = 0; i < samples.count; i++) {
        const sample *s = samples.items[i];
        const option *kept = best_kept(t, s);
        for (const option *o = s->options; o < s->options + s->count; o++)
            gains[o->entry] +=
                kept ? fmax(kept->loss - o->loss, 0) : fmax(UNCOVERED_LOSS - o->loss, 1);
    }
    int best = 0;
    for (int i = 1; i < t->entry_count; i++)
        if (gains[i] > gains[best]) best = i;
    if (gains[best] > 0) t->entries[best].kept = true;
    return gains[best] > 0;
}

double prune_entries(sample_set samples, fit_rules rules, tree *t) {
    for (int kept = 0; kept < rules.most_configs && lost_share(t, samples) > rules.tolerance;
         kept++)
        if (!keep_most_useful(t, samples)) break;
    /* An early choice is a compromise, which later ones may have made needless. */
    for (int i = 0; i < SWAP_ROUNDS * t->entry_count; i++) {
        tree_entry *e = &t->entries[i % t->entry_count];
        if (!e->kept) continue;
        e->kept = false;
        keep_most_useful(t, samples);
    }
    return lost_share(t, samples);
}
