#include "cli/check_summary.h"

#include <sys/utsname.h>

#define LINE "  %-10s"

static void print_machine(nmm_context *device) {
    const backend *b = device->backend;
    const nmm_device_info *info = &device->device;
    struct utsname host = {0};
    uname(&host);
    printf(LINE "%s, kernels %.8s, on %s %s\n", "nibblemm", nmm_version(), b->digest, host.sysname,
           host.machine);
    printf(LINE "%s, %d %s\n", "device", info->model, info->processors,
           is_gpu(device) ? "SMs" : "threads");
    printf(LINE "%s\n", "code", info->arch);
    char line[512];
    if (b->describe_driver) {
        b->describe_driver(device, line, sizeof line);
        printf(LINE "%s\n", "driver", line);
    }
    if (!b->describe_compiler) return;
    const char *found = b->describe_compiler(line, sizeof line) == NMM_OK ? line : "none";
    printf(LINE "%.*s\n", "NVRTC", (int)strcspn(found, " "), found); /* its path follows */
}

/* By name alone, since a value may be a path. */
static void print_options(const settings *s) {
    char names[512];
    text t = text_in(names, sizeof names);
    append_given_options(&t, s);
    printf(LINE "%s\n", "options", t.length ? names + 1 : "none");
}

static const char *scheme_of(const trial *t) { return t->scheme; }

/* Shows whether failures go with a scheme or with a config. */
static void print_failures_by(const suite *run, const char *what,
                              const char *(*key)(const trial *)) {
    const trial *trials = run->trials.items;
    printf(LINE "trials by %s:", "failed", what);
    for (int i = 0; i < run->trials.count; i++) {
        int ran = 0, failed = 0, j = 0;
        for (; j < run->trials.count; j++) {
            if (strcmp(key(&trials[i]), key(&trials[j])) != 0) continue;
            if (j < i) break;
            ran += run->results[j].cases > 0;
            failed += run->results[j].failures > 0;
        }
        if (failed) printf("  %s %d/%d", key(&trials[i]), failed, ran);
    }
    printf("\n");
}

void print_check_summary(const settings *s, const suite *run, nmm_status status) {
    int ran = 0;
    for (int i = 0; i < run->trials.count; i++) ran += run->results[i].cases > 0;
    printf("\nTo report this run, paste these lines:\n");
    print_machine(run->device);
    print_options(s);
    printf(LINE "%d passed and %d failed, in %d of %d trials%s\n", "cases",
           run->total.cases - run->total.failures, run->total.failures, ran, run->trials.count,
           status == NMM_DEVICE_FAILED ? "; the device faulted" : "");
    if (!run->total.failures) return;
    print_failures_by(run, "scheme", scheme_of);
    print_failures_by(run, "config", config_of);
}
