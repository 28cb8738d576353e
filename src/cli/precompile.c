#include "cli/precompile.h"

#include "cli/measure.h"
#include "cli/report.h"
#include "core/check.h"

typedef struct compile_job {
    const char *scheme;
    nmm_problem problem;
    nmm_plan_options options; /* with no config, the job is the kernel that packs */
    int variant;
} compile_job;

typedef struct compile_list {
    nmm_context *device;
    compile_job *jobs;
    int count;
} compile_list;

static void pack_a_small_weight(nmm_context *device, nmm_format format) {
    void *mark = temporary_mark();
    format.n = 1;
    generator g = {0};
    ref_weight w = random_weight(&g, &format, ANY_VALUES);
    buffers b = {device, .cache_bytes = 1};
    load_reference_weight(&b, &w, 1);
    free_buffers(&b);
    temporary_release(mark);
}

static void compile(void *argument, int64_t item, int worker) {
    (void)worker;
    const compile_list *list = argument;
    const compile_job *job = &list->jobs[item];
    nmm_plan *plan;
    if (!job->options.config) pack_a_small_weight(list->device, job->problem.format);
    else if (nmm_plan_create(list->device, &job->problem, &job->options, &plan) == NMM_OK)
        nmm_plan_destroy(plan);
}

static bool has_aligned_rows(const nmm_problem *p) {
    return dense_rows_are_aligned(p->x_dtype, p->format.k);
}

/* Of the shape, kernels depend only on the variant and on whether X's rows are aligned. */
static void add_job(compile_list *list, compile_job job) {
    for (const compile_job *old = list->jobs; old < list->jobs + list->count; old++) {
        if (old->scheme == job.scheme &&
            !old->problem.format.experts == !job.problem.format.experts &&
            old->problem.x_dtype == job.problem.x_dtype &&
            old->problem.format.hadamard == job.problem.format.hadamard && old->options.config &&
            has_aligned_rows(&old->problem) == has_aligned_rows(&job.problem) &&
            old->variant == job.variant && !strcmp(old->options.config, job.options.config))
            return;
    }
    list->jobs[list->count++] = job;
}

nmm_status precompile(const settings *s, nmm_context *device, const bench_item *items, int count) {
    if (!is_gpu(device)) return NMM_OK;
    double started = seconds_now();
    compile_list list = {
        device, temporary((size_t)s->scheme_count * 2 * (MAX_CONFIGS + 1), sizeof(compile_job)), 0};
    /* A scheme's configs share the kernel that packs, and those of the activation pass. */
    for (int scheme = 0; scheme < s->scheme_count; scheme++) {
        const bench_item *item = items;
        while (item < items + count && item->scheme != s->schemes[scheme]) item++;
        if (item == items + count) continue;
        list.jobs[list.count++] = (compile_job){.problem = item->problem};
        nmm_plan_options options = {.config = item->configs.items[0].name, .flags = plan_flags(s)};
        add_job(&list, (compile_job){item->scheme, item->problem, options,
                                     item->configs.items[0].variant});
    }
    for (const bench_item *item = items; item < items + count; item++) {
        for (int i = 0; i < item->configs.count; i++) {
            nmm_plan_options options = {.config = item->configs.items[i].name,
                                        .flags = plan_flags(s)};
            add_job(&list, (compile_job){item->scheme, without_pass(&item->problem, options.flags),
                                         options, item->configs.items[i].variant});
        }
    }
    printf("loading or compiling %d plans\n", list.count);
    TRY(run_on_threads(device, host_cores(), list.count, compile, &list));
    printf("ready after %.1f s\n", seconds_now() - started);
    return NMM_OK;
}
