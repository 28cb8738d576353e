/* What bench prints: a row for each measurement, and geometric means at the end. */
#ifndef NMM_CLI_BENCH_RESULTS_H
#define NMM_CLI_BENCH_RESULTS_H

#include "cli/candidates.h"
#include "support/table.h"

/* Microseconds; NaN where there is none. */
typedef struct timing {
    double alone, with_pass;
} timing;

/* One scheme at one shape. */
typedef struct bench_item {
    const char *scheme;
    shape size;
    nmm_problem problem;
    candidates configs;
    double dense, floor; /* microseconds; NaN where there is none */
    double bytes;        /* that it moves */
    timing best;
    double choice_over_best; /* under --config best: the time of the library's choice, as a ratio */
} bench_item;

#define BENCH_COLUMNS 15
extern const column bench_columns[BENCH_COLUMNS];

/* The weight, X and Y of the product alone, each once. */
double bytes_moved(const nmm_problem *whole, uint32_t flags);
/* The least time that the hardware could take. NaN for a device whose limits are not known. */
double floor_microseconds(const nmm_device_info *device, const nmm_problem *whole, uint32_t flags);
void add_bench_row(table *out, const bench_item *item, const char *config_name, timing t);
/* `items` holds each scheme's shapes in turn. */
void print_means(const settings *s, const bench_item *items);
void print_choice_losses(const settings *s, const bench_item *items);

#endif
