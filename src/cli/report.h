/* The frame of a command that runs on a device and fills a table. */
#ifndef NMM_CLI_REPORT_H
#define NMM_CLI_REPORT_H

#include "cli/command.h"
#include "support/table.h"

typedef nmm_status (*report_body)(settings *s, nmm_context *device, table *t);

/* Also prints its name, and starts the watchdog. */
nmm_status open_named_device(const settings *s, nmm_context **device);
/* Saves the table if `body` succeeds or finds a wrong result. */
nmm_status run_report(settings *s, const column *columns, int column_count, report_body body);

/* Gives bench and plan the schemes, shapes and dtype that were not named. */
void fill_defaults(settings *s, const nmm_context *device);
uint32_t plan_flags(const settings *s);
/* Among the shapes. */
int count_stacks(const settings *s);
/* The problem of one scheme at one shape, with floating-point X. */
nmm_status problem_at(const settings *s, const char *scheme, shape size, nmm_problem *wanted);

#endif
