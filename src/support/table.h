/* A table that is printed row by row, and saved as CSV once it is whole. */
#ifndef NMM_SUPPORT_TABLE_H
#define NMM_SUPPORT_TABLE_H

#include <stdio.h>

#include "base/error.h"
#include "support/shape.h"
#include "support/temporary.h"

typedef struct column {
    const char *title, *csv_name;
    int width; /* negative to align left */
} column;

typedef struct table {
    const column *columns;
    int column_count;
    const char *path; /* of the CSV file; NULL for none */
    bool silent;      /* only the file is wanted */
    int next;
    FILE *csv; /* in memory */
    char *text;
    size_t bytes;
} table;

/* Fails now, and not after a long run, if the file cannot be written. */
nmm_status table_open(table *t);
void table_print_titles(const table *t);
/* Each adds the next cell. A row ends with its last column. */
void table_text(table *t, const char *text);
/* Blank for NaN. The file gets six digits, whatever `decimals` is. */
void table_number(table *t, double value, int decimals);
void table_shape(table *t, shape size);
/* A last column, which a table with no stacks leaves out. */
#define EXPERTS_COLUMN                                                                             \
    { "experts", "experts", 7 }
bool ends_with_experts(const table *t);
void table_experts(table *t, shape size);
/* Replaces the file in one step if `complete`, and otherwise leaves it alone. */
nmm_status table_close(table *t, bool complete);

#endif
