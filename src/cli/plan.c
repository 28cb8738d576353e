#include "cli/candidates.h"
#include "cli/report.h"

static const column columns[] = {
    {"scheme", "scheme", -16}, {"M", "M", 6},         {"N", "N", 6}, {"K", "K", 6},
    {"config", "config", -31}, {"why", "reason", -1}, EXPERTS_COLUMN};

static nmm_status plan(settings *s, nmm_context *device, table *out) {
    if (wants_best(s)) return REFUSE("plan times nothing; nibblemm bench --config best does");
    fill_defaults(s, device);
    for (int i = 0; i < s->scheme_count * s->shapes.count; i++) {
        const char *scheme = s->schemes[i / s->shapes.count];
        shape size = s->shapes.items[i % s->shapes.count];
        nmm_problem wanted;
        candidates found;
        TRY(problem_at(s, scheme, size, &wanted));
        TRY(list_candidates(s, device, &wanted, false, &found));
        if (!i) table_print_titles(out);
        for (int j = 0; j < found.count; j++) {
            table_text(out, scheme);
            table_shape(out, size);
            table_text(out, found.items[j].name);
            table_text(out, j == found.chosen ? found.reason : "not chosen");
            table_experts(out, size);
        }
    }
    return NMM_OK;
}

static nmm_status run_plan(settings *s) { return run_report(s, columns, COUNT_OF(columns), plan); }

const command plan_command = {
    .name = "plan",
    .summary = "show which config each shape gets, and why",
    .description =
        "Shows which config each scheme and shape gets, and why. Compiles and times nothing.\n\n"
        "--config all adds the other configs that suit the shape, and a pattern such as '*' lists\n"
        "all that match. The default schemes and shapes are those of bench.\n",
    .flags = SHARED_FLAGS | FLAG_TREES | FLAG_FEATURES | FLAG_EXPERTS,
    .run = run_plan};
