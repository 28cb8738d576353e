#include "fit/sweep_line.h"

#include "base/files.h"
#include "base/text.h"
#include "core/check.h"
#include "format/format.h"

#define MOST_MICROSECONDS 1e12
#define MOST_CELLS_OF_A_TITLE 3
#define WRAPPING " \t\""

// clang-format off
enum { MODEL, ARCH, KERNELS, DTYPE, PROCESSORS, FLAGS, SCHEME, M, N, K,
       CONFIG, TILE_M, TILE_N, TILE_K, SPLIT_K, EXPERTS, US };
static const char *const titles[SWEEP_COLUMNS] = {
    "device", "arch", "kernels", "dtype", "processors", "flags", "scheme", "M", "N", "K",
    "config", "tile_m", "tile_n", "tile_k", "split_k", "experts", "us"};
// clang-format on

static int filled_cells(const fields *f) {
    int count = 0;
    for (int i = 0; i < f->count; i++) count += f->items[i].length > 0;
    return count;
}

static int place_of(const fields *header, int column) {
    int at = header->count - 1;
    while (at >= 0 && !field_is(header->items[at], titles[column])) at--;
    return at;
}

/* Splits a line at the delimiter that gives the most cells, which it returns. */
static char split_at_likeliest(const char *line, fields *f) {
    char best = *DELIMITERS;
    int most = 0;
    for (const char *delimiter = DELIMITERS; *delimiter; delimiter++) {
        split_columns(line, *delimiter, WRAPPING, f);
        if (f->count > most) best = *delimiter, most = f->count;
    }
    split_columns(line, best, WRAPPING, f);
    return best;
}

static nmm_status read_header(sweep_reader *r, const char *line) {
    memcpy(r->header_text, line, strlen(line) + 1);
    r->delimiter = split_at_likeliest(r->header_text, &r->header);
    if (r->header.count > MAX_SWEEP_COLUMNS)
        return REFUSE("it has over %d columns", MAX_SWEEP_COLUMNS);
    for (int column = 0; column < SWEEP_COLUMNS; column++) {
        r->place[column] = place_of(&r->header, column);
        if (r->place[column] < 0 && ((column >= SCHEME && column <= K) || column == US))
            return REFUSE("there is no column \"%s\"; nibblemm sweep writes such files",
                          titles[column]);
    }
    return NMM_OK;
}

static field cell(const sweep_reader *r, int column) {
    return r->place[column] < 0 ? (field){"", 0} : r->cells.items[r->place[column]];
}

static nmm_status read_name(const sweep_reader *r, int column, char *name, size_t bytes) {
    field f = cell(r, column);
    if ((size_t)f.length >= bytes)
        return REFUSE("%s is over %zu bytes long", titles[column], bytes - 1);
    memcpy(name, f.text, (size_t)f.length);
    return NMM_OK;
}

/* A column that the file lacks gives `least`. */
static nmm_status read_whole(const sweep_reader *r, int column, int least, int most, int *number) {
    field f = cell(r, column);
    int64_t value = least;
    if (r->place[column] >= 0 && (!parse_whole(f, most, &value) || value < least))
        return REFUSE("%s is \"%.*s\"; it must be from %d to %d", titles[column],
                      (int)smaller(f.length, 32), f.text, least, most);
    *number = (int)value;
    return NMM_OK;
}

/* With no column of names, a config is what the columns between K and us say: "BM8-SPLIT2". */
static nmm_status read_config(const sweep_reader *r, config *c) {
    TRY(read_name(r, CONFIG, c->name, sizeof c->name));
    if (r->place[CONFIG] < 0) {
        text name = text_in(c->name, sizeof c->name);
        for (int i = r->place[K] + 1; i < r->place[US]; i++) {
            field title = r->header.items[i], value = r->cells.items[i];
            if (value.length && i != r->place[EXPERTS])
                append(&name, "%s%.*s%.*s", name.length ? "-" : "", title.length, title.text,
                       value.length, value.text);
        }
        if (name.cut) return REFUSE("the config's name is too long");
    }
    if (!is_plain_name(c->name))
        return REFUSE("a config's name must hold only letters, digits, and any of _ . -");
    TRY(read_whole(r, TILE_M, 1, MAX_DIMENSION, &c->tile_m));
    TRY(read_whole(r, TILE_N, 1, MAX_DIMENSION, &c->tile_n));
    TRY(read_whole(r, TILE_K, 1, MAX_DIMENSION, &c->tile_k));
    return read_whole(r, SPLIT_K, 1, MAX_DIMENSION, &c->split_k);
}

static nmm_status read_setup(const sweep_reader *r, sweep_setup *s) {
    int flags;
    TRY(read_name(r, MODEL, s->model, sizeof s->model));
    TRY(read_name(r, ARCH, s->arch, sizeof s->arch));
    if (!is_plain_name(s->arch)) return REFUSE("arch is \"%s\", which is no name", s->arch);
    TRY(read_name(r, KERNELS, s->kernels, sizeof s->kernels));
    TRY(read_name(r, DTYPE, s->dtype, sizeof s->dtype));
    TRY(read_whole(r, FLAGS, 0, (int)feature_flags(), &flags));
    s->flags = (uint32_t)flags;
    return read_whole(r, PROCESSORS, 1, MAX_DIMENSION, &s->processors);
}

static nmm_status read_time(sweep_reader *r, double *microseconds) {
    char word[MAX_SWEEP_LINE];
    field f = cell(r, US);
    *(char *)mempcpy(word, f.text, (size_t)f.length) = 0;
    char *comma = strchr(word, ','), *point = strchr(word, '.');
    if (comma && point && (comma + 4 == point || point + 4 == comma)) {
        char *thousands = comma < point ? comma : point; /* as in 1,234.5 and 1.234,5 */
        thousands[4] = '.';
        memmove(thousands, thousands + 1, strlen(thousands));
    } else if (comma) {
        r->has_decimal_comma |= strlen(comma + 1) != 3 || comma - word > 3 || *word == '0';
        if (!r->first_comma_line) r->first_comma_line = r->line;
        *comma = '.';
    } else r->has_point |= point != NULL;
    *microseconds = NAN;
    if (!*word || (parse_number(word, microseconds) && *microseconds > 1 / MOST_MICROSECONDS &&
                   *microseconds < MOST_MICROSECONDS))
        return NMM_OK;
    return REFUSE("us is \"%.*s\"; it must be a time above zero, or empty",
                  (int)smaller(f.length, 32), f.text);
}

static nmm_status read_row(sweep_reader *r, sweep_values *v) {
    if (r->cells.count != r->header.count)
        return REFUSE("it has %d columns, and the header %d", r->cells.count, r->header.count);
    int m, n, k, experts;
    TRY(read_setup(r, &v->setup));
    TRY(read_name(r, SCHEME, v->scheme, sizeof v->scheme));
    TRY(read_config(r, &v->config));
    TRY(read_whole(r, M, 1, MAX_M, &m));
    TRY(read_whole(r, N, 1, MAX_DIMENSION, &n));
    TRY(read_whole(r, K, 1, MAX_DIMENSION, &k));
    TRY(read_whole(r, EXPERTS, 0, MAX_EXPERTS, &experts));
    v->size = (shape){m, n, k, experts};
    v->setup.of_stacks = experts > 0;
    return read_time(r, &v->microseconds);
}

nmm_status read_sweep_line(sweep_reader *r, const char *bytes, size_t length, sweep_values *v) {
    memset(v, 0, sizeof *v);
    if (memchr(bytes, 0, length)) return REFUSE("it is not text in UTF-8; save the file as CSV");
    if (length >= MAX_SWEEP_LINE) return REFUSE("it is over %d bytes long", MAX_SWEEP_LINE - 1);
    char line[MAX_SWEEP_LINE];
    size_t mark = byte_order_mark(bytes, length);
    *(char *)mempcpy(line, bytes + mark, length - mark) = 0;
    if (!strncmp(line, "# ", 2)) return NMM_OK;
    /* Joined files repeat the header. */
    if (!r->delimiter || strcasestr(line, titles[SCHEME])) {
        split_at_likeliest(line, &r->cells);
        if (!r->delimiter && filled_cells(&r->cells) <= MOST_CELLS_OF_A_TITLE) return NMM_OK;
        if (!r->delimiter || place_of(&r->cells, SCHEME) >= 0) return read_header(r, line);
    }
    split_columns(line, r->delimiter, WRAPPING, &r->cells);
    return filled_cells(&r->cells) ? read_row(r, v) : NMM_OK;
}

nmm_status finish_sweep_lines(sweep_reader *r) {
    if (!r->delimiter && r->line > 1) {
        r->line = 1;
        return read_header(r, "");
    }
    if (!r->first_comma_line || (r->has_decimal_comma && !r->has_point)) return NMM_OK;
    r->line = r->first_comma_line;
    return REFUSE("the comma in us may mark decimals or thousands; write all times as 1234.5");
}
