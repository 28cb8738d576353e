/* The file that a sweep adds to as it goes, and from which a later run resumes. */
#ifndef NMM_CLI_SWEEP_LOG_H
#define NMM_CLI_SWEEP_LOG_H

#include "cli/contest.h"
#include "fit/sweep_file.h"

typedef struct sweep_log {
    const char *path;
    FILE *file;
    sweep_setup setup;
    sweep_rows earlier;
} sweep_log;

/* Refuses a file that is no sweep, or one of another setup. Close the log even if this fails. */
nmm_status log_open(sweep_log *log, const settings *s, nmm_context *device);
/* Whether an earlier run measured each of the item's configs. */
bool log_covers(const sweep_log *log, const bench_item *item);
nmm_status log_add(sweep_log *log, const bench_item *item, const runner *runners);
/* Passes `status` on. */
nmm_status log_close(sweep_log *log, nmm_status status);

#endif
