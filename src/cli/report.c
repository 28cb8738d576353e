#include "cli/report.h"
#include "support/watchdog.h"

#define GPU_TIMEOUT 10.0

nmm_status open_named_device(const settings *s, nmm_context **device) {
    TRY(nmm_context_create(
        &(nmm_context_options){.device = s->device, .arch = s->arch, .trees = s->trees}, device));
    nmm_device_info info;
    TRY(nmm_context_describe(*device, &info));
    printf("%s: %s, %s, %d %s\n", info.device, info.model, info.arch, info.processors,
           is_gpu(*device) ? "SMs" : "threads");
    watchdog_start(s->given & FLAG_TIMEOUT ? s->timeout : is_gpu(*device) ? GPU_TIMEOUT : 0);
    return NMM_OK;
}

nmm_status run_report(settings *s, const column *columns, int column_count, report_body body) {
    table t = {.columns = columns, .column_count = column_count, .path = s->csv};
    if (ends_with_experts(&t) && !s->experts && !count_stacks(s)) t.column_count--;
    TRY(table_open(&t));
    nmm_context *device = NULL;
    nmm_status status = open_named_device(s, &device);
    if (status == NMM_OK) status = body(s, device, &t);
    nmm_status saved = table_close(&t, status == NMM_OK || status == WRONG_RESULT);
    nmm_context_destroy(device);
    return saved == NMM_OK ? status : saved;
}

void fill_defaults(settings *s, const nmm_context *device) {
    static const char *const schemes[] = {"w4a4", "w4a8", "w8a8", "fp8", "w4a16-g128", "nf4-g128"};
    if (!s->scheme_count) {
        memcpy(s->schemes, schemes, sizeof schemes);
        s->scheme_count = COUNT_OF(schemes);
    }
    if (s->experts) add_stack_sample(&s->shapes, s->sample, s->seed, is_gpu(device), s->experts);
    else add_sample(&s->shapes, s->sample, s->seed, is_gpu(device), plan_flags(s) & NMM_GATED);
    if (!s->shapes.count)
        for (int64_t m = 1; m <= 256; m *= 16) add_shape(&s->shapes, (shape){m, 4096, 4096});
    for (shape *size = s->shapes.items; size < s->shapes.items + s->shapes.count; size++)
        if (!size->experts) size->experts = s->experts;
    if (!s->dtype) s->dtype = is_gpu(device) ? NMM_BF16 : NMM_F32;
}

int count_stacks(const settings *s) {
    int count = 0;
    for (int i = 0; i < s->shapes.count; i++) count += s->experts || s->shapes.items[i].experts;
    return count;
}

uint32_t plan_flags(const settings *s) { return s->operation.flags; }

nmm_status problem_at(const settings *s, const char *scheme, shape size, nmm_problem *wanted) {
    *wanted =
        (nmm_problem){.x_dtype = s->dtype, .y_dtype = s->dtype, .min_m = size.m, .max_m = size.m};
    /* Models come in 16 bits, and so do their group scales. */
    nmm_dtype dense_dtype = s->dtype == NMM_F16 ? NMM_F16 : NMM_BF16;
    TRY(nmm_format_parse(scheme, size.n, size.k, dense_dtype, &wanted->format));
    wanted->format.experts = (int32_t)size.experts;
    return NMM_OK;
}
