#include "support/table.h"

#include <stdlib.h>

#include "portable/base.h"
#include "support/publish.h"

nmm_status table_open(table *t) {
    if (t->path) TRY(publish(t->path, NULL, 0));
    t->csv = open_memstream(&t->text, &t->bytes);
    if (!t->csv) return NO_MEMORY("a table");
    for (int i = 0; i < t->column_count; i++)
        fprintf(t->csv, "%s%c", t->columns[i].csv_name, i + 1 < t->column_count ? ',' : '\n');
    return NMM_OK;
}

static void print_cell(const table *t, int index, const char *text) {
    int width = t->columns[index].width;
    if (t->silent) return;
    if (index + 1 < t->column_count) printf("%*s ", width, text);
    else printf("%*s\n", width < 0 ? 0 : width, text);
}

void table_print_titles(const table *t) {
    for (int i = 0; i < t->column_count; i++) print_cell(t, i, t->columns[i].title);
}

static void add_cell(table *t, const char *shown, const char *saved) {
    print_cell(t, t->next, shown);
    t->next = (t->next + 1) % t->column_count;
    const char *quote = strpbrk(saved, ",\"\r\n") ? "\"" : "";
    fputs(quote, t->csv);
    for (const char *c = saved; *c; c++) fprintf(t->csv, "%c%s", *c, *c == '"' ? quote : "");
    fprintf(t->csv, "%s%c", quote, t->next ? ',' : '\n');
}

void table_text(table *t, const char *text) { add_cell(t, text, text); }

void table_number(table *t, double value, int decimals) {
    char shown[32] = "-", saved[32] = "";
    if (!isnan(value)) {
        snprintf(shown, sizeof shown, "%.*f", decimals, value);
        snprintf(saved, sizeof saved, value == floor(value) ? "%.0f" : "%.6g", value);
    }
    add_cell(t, shown, saved);
}

void table_shape(table *t, shape size) {
    table_number(t, (double)size.m, 0);
    table_number(t, (double)size.n, 0);
    table_number(t, (double)size.k, 0);
}

bool ends_with_experts(const table *t) {
    return !strcmp(t->columns[t->column_count - 1].title, "experts");
}

void table_experts(table *t, shape size) {
    if (ends_with_experts(t)) table_number(t, (double)size.experts, 0);
}

nmm_status table_close(table *t, bool complete) {
    nmm_status status = fclose(t->csv) ? NO_MEMORY("a table") : NMM_OK;
    if (status == NMM_OK && complete && t->path) status = publish(t->path, t->text, t->bytes);
    free(t->text);
    return status;
}
