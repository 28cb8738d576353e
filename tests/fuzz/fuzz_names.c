/* Up to four lines: the names of a scheme, a config, a device and an architecture. */
#include <strings.h>

#include "fuzz.h"

static void plan(nmm_context *context, const nmm_format *format, const char *config) {
    nmm_problem wanted = {*format, NMM_BF16, NMM_BF16, .min_m = 16, .max_m = 16};
    nmm_plan *made;
    nmm_plan_info info;
    if (!accepted(nmm_plan_create(context, &wanted, &(nmm_plan_options){.config = config}, &made)))
        return;
    EXPECT(nmm_plan_describe(made, 16, &info) == NMM_OK);
    EXPECT(!config || !strcasecmp(info.config, config));
    nmm_plan_destroy(made);
}

static void fuzz(const char *bytes, size_t count) {
    char *rest = terminated(bytes, count);
    const char *scheme = strsep(&rest, "\n"), *config = strsep(&rest, "\n");
    nmm_format format;
    nmm_format_info info;
    if (!accepted(nmm_format_parse(scheme, 72, 32768, NMM_F16, &format))) return;
    EXPECT(nmm_format_describe(&format, &info) == NMM_OK && !strcasecmp(info.scheme, scheme));

    nmm_context_options options = {.cache_dir = ""};
    options.device = strsep(&rest, "\n");
    options.arch = rest;
    nmm_context *context;
    nmm_status status = nmm_context_create(&options, &context);
    if (status == NMM_UNAVAILABLE || !accepted(status)) return;
    plan(context, &format, config);
    nmm_context_destroy(context);
}
