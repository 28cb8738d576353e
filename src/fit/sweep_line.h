/* Reading the lines of a sweep, also after a spreadsheet has saved it. */
#ifndef NMM_FIT_SWEEP_LINE_H
#define NMM_FIT_SWEEP_LINE_H

#include "fit/sweep_file.h"
#include "support/fields.h"

#define SWEEP_COLUMNS 17

/* Starts from zero. */
typedef struct sweep_reader {
    int line;
    char delimiter; /* 0 before the header */
    char header_text[MAX_SWEEP_LINE];
    fields header, cells;
    int place[SWEEP_COLUMNS]; /* -1 for a column that the file lacks */
    /* A time such as 12,345 may have a decimal comma or thousands. The other times must tell. */
    bool has_decimal_comma, has_point;
    int first_comma_line;
} sweep_reader;

/* All of its unused bytes are zero. */
typedef struct sweep_values {
    sweep_setup setup;
    char scheme[NMM_NAME_BYTES];
    config config; /* with no name, unless the line gives a config's time */
    shape size;
    double microseconds;
} sweep_values;

nmm_status read_sweep_line(sweep_reader *r, const char *bytes, size_t length, sweep_values *v);
/* Checks what only the whole file shows. A refusal sets `line`. */
nmm_status finish_sweep_lines(sweep_reader *r);

#endif
