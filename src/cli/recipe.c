#include "cli/candidates.h"
#include "cli/report.h"
#include "core/check.h"
#include "plan/context.h"

static nmm_status print_recipe(settings *s, nmm_context *device) {
    if (!device->backend->write_recipe)
        return REFUSE("only GPU kernels have recipes; with no GPU, name one with --arch sm_90a");
    if (s->scheme_count != 1 || s->shapes.count != 1 || wants_best(s))
        return REFUSE("usage: nibblemm recipe --scheme NAME --shape MxNxK [options]");
    fill_defaults(s, device);
    nmm_problem wanted;
    problem p;
    candidates found;
    TRY(problem_at(s, s->schemes[0], s->shapes.items[0], &wanted));
    TRY(check_problem(&wanted, &(nmm_plan_options){.flags = plan_flags(s)}, &p));
    TRY(list_candidates(s, device, &wanted, false, &found));
    if (found.count > 1)
        return REFUSE("%d configs match \"%s\"; name one, such as %s", found.count, s->config,
                      found.items[0].name);
    char *recipe = temporary(RECIPE_BYTES, 1);
    device->backend->write_recipe(device, &p, found.items, recipe);
    printf("// %s, %s\n%s", s->schemes[0], found.items[0].name, recipe);
    return NMM_OK;
}

static nmm_status run_recipe(settings *s) {
    nmm_context_options options = {.device = s->device, .arch = s->arch, .trees = s->trees};
    nmm_context *device;
    TRY(s->arch && !s->device ? create_offline_context(&options, &device)
                              : nmm_context_create(&options, &device));
    nmm_status status = print_recipe(s, device);
    nmm_context_destroy(device);
    return status;
}

const command recipe_command = {
    .name = "recipe",
    .summary = "print the text that a GPU kernel is compiled from",
    .description =
        "Prints the recipe of the GPU kernel for one scheme and shape: the constants and parts\n"
        "that src/cuda/kernels/contract.cuh explains. --config names another config than the\n"
        "chosen one. With --arch and no --device, it needs no GPU.\n",
    .flags = FLAG_SCHEME | FLAG_SHAPE | FLAG_DEVICE | FLAG_ARCH | FLAG_DTYPE | FLAG_CONFIG |
             FLAG_TREES | FLAG_FEATURES | FLAG_EXPERTS,
    .run = run_recipe};
