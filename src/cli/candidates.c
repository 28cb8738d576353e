#include "cli/candidates.h"

#include <fnmatch.h>

#include "cli/report.h"
#include "core/check.h"
#include "core/choose.h"

bool wants_best(const settings *s) { return s->config && !strcmp(s->config, "best"); }

nmm_status list_candidates(const settings *s, nmm_context *device, const nmm_problem *wanted,
                           candidates *found) {
    bool suited = wants_best(s) || (s->config && !strcmp(s->config, "all"));
    bool pattern = s->config && strpbrk(s->config, "*?[");
    nmm_plan_options options = {.config = suited || pattern ? NULL : s->config,
                                .flags = plan_flags(s)};
    problem p;
    choice chosen;
    TRY(check_problem(wanted, &options, &p));
    TRY(choose_config(device, &p, &options, &chosen));

    nmm_problem bucket = *wanted;
    bucket.max_m = m_bucket(wanted->max_m);
    config_list list;
    TRY(list_every_config(device, &bucket, options.flags, &list));
    *found = (candidates){temporary((size_t)list.count, NMM_NAME_BYTES), 0, -1, chosen.reason};
    for (const config *c = list.items; c < list.items + list.count; c++) {
        bool is_chosen = !strcmp(c->name, chosen.config.name);
        if (pattern ? fnmatch(s->config, c->name, 0) != 0 : !is_chosen && !(suited && c->suits_m))
            continue;
        if (is_chosen) found->chosen = found->count;
        memcpy(found->names[found->count++], c->name, NMM_NAME_BYTES);
    }
    return found->count ? NMM_OK : REFUSE("no config matches \"%s\" on this device", s->config);
}
