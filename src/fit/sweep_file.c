#include "fit/sweep_file.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/files.h"
#include "fit/sweep_line.h"

/* Files of 0.1.0 have no column of experts. */
#define HEADER_START                                                                               \
    "device,arch,kernels,dtype,processors,flags,scheme,M,N,K,config,tile_m,tile_n,tile_k,split_k,"

const char sweep_header[] = HEADER_START "experts,us\n";

void print_sweep_row(FILE *to, const sweep_row *row) {
    const sweep_setup *s = row->setup;
    const config *c = row->config;
    fprintf(to, "%s,%s,%s,%s,%d,%u,%s,%" PRId64 ",%" PRId64 ",%" PRId64 ",%s,%d,%d,%d,%d,",
            s->model, s->arch, s->kernels, s->dtype, s->processors, s->flags, row->scheme,
            row->size.m, row->size.n, row->size.k, c->name, c->tile_m, c->tile_n, c->tile_k,
            c->split_k);
    fprintf(to, "%" PRId64 ",", row->size.experts);
    if (!isnan(row->microseconds)) fprintf(to, "%.5g", row->microseconds);
    fputc('\n', to);
}

typedef struct name_pool {
    const void *items[MAX_SWEEP_NAMES];
    int count;
} name_pool;

typedef struct sweep_names {
    name_pool setups, schemes, configs;
} sweep_names;

/* NULL if the pool is full. Every byte of `value` counts, padding too. */
static const void *intern(name_pool *pool, const void *value, size_t bytes) {
    for (int i = pool->count - 1; i >= 0; i--)
        if (!memcmp(pool->items[i], value, bytes)) return pool->items[i];
    if (pool->count == MAX_SWEEP_NAMES) return NULL;
    return pool->items[pool->count++] = memcpy(temporary(bytes, 1), value, bytes);
}

static nmm_status add_line(sweep_reader *r, const char *bytes, size_t length, sweep_rows *rows) {
    sweep_values v;
    TRY(read_sweep_line(r, bytes, length, &v));
    if (!*v.config.name) return NMM_OK; /* no row, or a baseline's */
    sweep_row row = {intern(&rows->names->setups, &v.setup, sizeof v.setup),
                     intern(&rows->names->schemes, v.scheme, sizeof v.scheme), v.size,
                     intern(&rows->names->configs, &v.config, sizeof v.config), v.microseconds};
    if (!row.setup || !row.scheme || !row.config)
        return REFUSE("there are over %d devices, schemes or configs", MAX_SWEEP_NAMES);
    rows->items[rows->count++] = row;
    return NMM_OK;
}

static bool is_line_break(char c) { return c == '\n' || c == '\r'; }

static nmm_status add_lines(sweep_reader *r, const char *at, const char *end, sweep_rows *rows) {
    for (r->line = 1; at < end; r->line++) {
        const char *line = at;
        TRY(add_line(r, line, take_line(&at, end), rows));
    }
    return finish_sweep_lines(r);
}

static bool starts_as(const char *header, const char *bytes, size_t count) {
    return !memcmp(bytes, header, count < strlen(header) ? count : strlen(header));
}

size_t whole_sweep_bytes(const char *bytes, size_t count) {
    if (!starts_as(sweep_header, bytes, count) && !starts_as(HEADER_START "us\n", bytes, count))
        return count;
    while (count && !is_line_break(bytes[count - 1])) count--;
    return count;
}

static int by_problem(const void *left, const void *right) {
    const sweep_row *a = left, *b = right;
    int64_t order = strcmp(a->scheme, b->scheme);
    if (!order) order = a->size.experts - b->size.experts;
    if (!order) order = a->size.n - b->size.n;
    if (!order) order = a->size.k - b->size.k;
    if (!order) order = a->size.m - b->size.m;
    return (order > 0) - (order < 0);
}

static int by_problem_and_config(const void *left, const void *right) {
    const sweep_row *a = left, *b = right;
    int order = by_problem(a, b);
    return order ? order : strcmp(a->config->name, b->config->name);
}

nmm_status parse_sweep(const char *source, const char *bytes, size_t count, sweep_rows *rows) {
    count = whole_sweep_bytes(bytes, count);
    size_t lines = 0;
    for (size_t i = 1; i < count; i++)
        lines += is_line_break(bytes[i - 1]) && !is_line_break(bytes[i]);
    if (lines > (size_t)(MAX_SWEEP_ROWS - rows->count))
        return REFUSE("%s: that makes over %d rows", source, MAX_SWEEP_ROWS);
    sweep_row *grown = temporary((size_t)rows->count + lines + 1, sizeof *grown);
    if (rows->count) memcpy(grown, rows->items, (size_t)rows->count * sizeof *grown);
    rows->items = grown;
    if (!rows->names) rows->names = temporary(1, sizeof *rows->names);

    sweep_reader r = {0};
    if (add_lines(&r, bytes, bytes + count, rows) != NMM_OK) return fault_in_line(source, r.line);
    qsort(rows->items, (size_t)rows->count, sizeof *rows->items, by_problem_and_config);
    return NMM_OK;
}

nmm_status load_sweep(const char *path, sweep_rows *rows) {
    blob file;
    TRY(read_whole_file(path, MAX_SWEEP_BYTES, &file));
    nmm_status status = parse_sweep(path, file.data, file.bytes, rows);
    if (status == NMM_OK && whole_sweep_bytes(file.data, file.bytes) < file.bytes)
        fprintf(stderr,
                "note: %s: the last line is left out: it has no newline, so a killed sweep may "
                "have cut it short\n",
                path);
    free(file.data);
    return status;
}

sweep_rows rows_at(const sweep_rows *all, const char *scheme, shape size) {
    sweep_row key = {.scheme = scheme, .size = size};
    sweep_row *first =
        all->count ? bsearch(&key, all->items, (size_t)all->count, sizeof key, by_problem) : NULL;
    if (!first) return (sweep_rows){0};
    const sweep_row *end = first;
    while (first > all->items && !by_problem(first - 1, &key)) first--;
    while (end < all->items + all->count && !by_problem(end, &key)) end++;
    return (sweep_rows){first, (int)(end - first), all->names};
}

const sweep_row *fastest_row(sweep_rows rows) {
    const sweep_row *best = NULL;
    for (int i = 0; i < rows.count; i++)
        if (rows.items[i].microseconds < (best ? best->microseconds : INFINITY))
            best = &rows.items[i];
    return best;
}
