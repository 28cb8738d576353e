#include "fit/regret.h"

#define FOLDS 4

/* Each layer gets a number, in order of N and K, and the numbers are dealt out in turn. */
static int *deal_folds(const dataset *d) {
    int *folds = temporary((size_t)d->sample_count, sizeof *folds), layers = 0;
    for (int i = 0; i < d->sample_count; i++) {
        int first = 0;
        while (!same_layer(d->samples[first].size, d->samples[i].size)) first++;
        folds[i] = first < i ? folds[first] : layers++ % FOLDS;
    }
    return folds;
}

static void cross_validate(fitting *f, fit_rules rules) {
    const dataset *d = f->data;
    const int *folds = deal_folds(d);
    tree *blind = temporary(1, sizeof *blind);
    for (int fold = 0; fold < FOLDS; fold++) {
        sample_set others = empty_set(d->sample_count);
        for (int i = 0; i < d->sample_count; i++)
            if (folds[i] != fold) others.items[others.count++] = &d->samples[i];
        if (!others.count || others.count == d->sample_count) continue;
        fit_tree(d, others, rules, blind);
        for (int i = 0; i < d->sample_count; i++)
            if (folds[i] == fold) f->verdicts[i].blind_pick = tree_option(blind, d, &d->samples[i]);
    }
}

nmm_status fit_and_test(const dataset *d, fit_rules rules, const shape *held_out,
                        int held_out_count, fitting *f) {
    f->data = d;
    f->verdicts = temporary((size_t)d->sample_count, sizeof *f->verdicts);
    sample_set seen = empty_set(d->sample_count);
    for (int i = 0; i < d->sample_count; i++) {
        for (int j = 0; j < held_out_count; j++)
            f->verdicts[i].held_out |= same_layer(held_out[j], d->samples[i].size);
        if (!f->verdicts[i].held_out) seen.items[seen.count++] = &d->samples[i];
    }
    if (!seen.count)
        return REFUSE("%s: no shape is left to fit to; each is held out, or has no time",
                      d->schemes[0]);
    f->pruning_loss = fit_tree(d, seen, rules, &f->tree);
    for (int i = 0; i < d->sample_count; i++) {
        verdict *v = &f->verdicts[i];
        v->pick = tree_option(&f->tree, d, &d->samples[i]);
        if (v->held_out) v->blind_pick = v->pick;
    }
    if (seen.count == d->sample_count) cross_validate(f, rules);
    return NMM_OK;
}

regret regret_of(const fitting *f, bool blind) {
    regret r = {0};
    double logs = 0;
    for (int i = 0; i < f->data->sample_count; i++) {
        const verdict *v = &f->verdicts[i];
        const option *o = blind ? v->blind_pick : v->held_out ? NULL : v->pick;
        if (!o) continue;
        double ratio = o->microseconds / f->data->samples[i].best;
        if (ratio > r.worst) r.worst = ratio, r.worst_at = &f->data->samples[i];
        logs += log(ratio);
        r.count++;
        r.far_behind += ratio > FAR_BEHIND;
    }
    r.mean = r.count ? exp(logs / r.count) : NAN;
    return r;
}
