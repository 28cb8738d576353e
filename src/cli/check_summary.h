/* The lines that end a check. They are for pasting into a report, so they hold no path and no name
 * of a host or a user. */
#ifndef NMM_CLI_CHECK_SUMMARY_H
#define NMM_CLI_CHECK_SUMMARY_H

#include "cli/command.h"

static inline const char *config_of(const trial *t) {
    return t->config.name[0] ? t->config.name : WEIGHT_TRIALS;
}

/* `status` is that of run_suite(). */
void print_check_summary(const settings *s, const suite *run, nmm_status status);

#endif
