/* The CSV file of a sweep: a row for each scheme, shape and config. */
#ifndef NMM_FIT_SWEEP_FILE_H
#define NMM_FIT_SWEEP_FILE_H

#include <stdio.h>

#include "core/backend.h"
#include "support/shape.h"
#include "support/temporary.h"

#define MAX_SWEEP_BYTES ((size_t)1 << 30)
#define MAX_SWEEP_ROWS (1 << 24)
#define MAX_SWEEP_LINE 1024
#define MAX_SWEEP_COLUMNS 64
#define MAX_SWEEP_NAMES 4096 /* distinct setups, schemes and configs, of each */

/* What a time depends on, beside the problem and the config. */
typedef struct sweep_setup {
    char model[128], arch[NMM_NAME_BYTES], kernels[NMM_NAME_BYTES], dtype[NMM_NAME_BYTES];
    int processors;
    uint32_t flags;
    int of_stacks;
} sweep_setup;

/* Rows share one copy of each setup, scheme and config. */
typedef struct sweep_row {
    const sweep_setup *setup;
    const char *scheme;
    shape size;
    const config *config;
    double microseconds; /* NaN if the config failed */
} sweep_row;

/* In temporary memory, and in order of scheme, experts, N, K and M. Starts from zero. */
typedef struct sweep_rows {
    sweep_row *items;
    int count;
    struct sweep_names *names;
} sweep_rows;

extern const char sweep_header[];
void print_sweep_row(FILE *to, const sweep_row *row);

/* How much of a file counts. One that is as a sweep wrote it ends at its last newline, since a kill
 * can cut a time short. */
size_t whole_sweep_bytes(const char *bytes, size_t count);
/* Adds a file's rows. `source` names it in messages. */
nmm_status parse_sweep(const char *source, const char *bytes, size_t count, sweep_rows *rows);
nmm_status load_sweep(const char *path, sweep_rows *rows);

sweep_rows rows_at(const sweep_rows *all, const char *scheme, shape size);
/* NULL if no row has a time. */
const sweep_row *fastest_row(sweep_rows rows);

#endif
