/* Reads shapes as people type them and spreadsheets save them. A line is a header, a row or a
 * title. One with two numbers or more is a row, so that a slip in a row is never taken for a title.
 */
#include "shapes/shapes.h"

#include <ctype.h>

#include "base/files.h"
#include "core/check.h"
#include "format/format.h"
#include "support/fields.h"

#define WRAPPING " \t\"'()[]{}"
#define SEPARATORS ",;|=:*" WRAPPING

typedef struct reader {
    const char *source;
    int line;           /* 0 if the text has only one */
    int columns[3];     /* of M, N and K */
    int experts_column; /* counted from 1; 0 for none */
    int width;          /* of the header; 0 before one */
    char delimiter;     /* of the header; 0 for blanks */
    int rows, last_row_line;
    shape first, last, sums; /* of the rows, repeats included */
} reader;

/* 0, 1 or 2 for the name M, N or K; otherwise -1. */
static int axis_named(field f) {
    const char *names = "mnk",
               *found = f.length == 1 ? strchr(names, tolower((uint8_t)*f.text)) : NULL;
    return found ? (int)(found - names) : -1;
}

/* Whether `at` is the x of 77x640, of 77 x 640 or of MxN, in a word that began at `start`. */
static bool is_times(const char *start, const char *at) {
    if (*at != 'x' && *at != 'X') return false;
    if (at == start) return is_digit(at[1]) || at[1] == ' ';
    if (at == start + 1 && axis_named((field){start, 1}) >= 0)
        return axis_named((field){at + 1, at[1] != 0}) >= 0;
    return (is_digit(*start) || *start == '-') && (is_digit(at[1]) || at[1] == '-' || at[1] == ' ');
}

/* Splits at anything that people put between numbers. */
static void split_words(const char *line, fields *f) {
    f->count = 0;
    for (const char *start = line, *at = line;; at++) {
        if (*at && !strchr(SEPARATORS, *at) && !is_times(start, at)) continue;
        if (at > start) add_field(f, start, at, WRAPPING);
        if (!*at) return;
        start = at + 1;
    }
}

/* Keeps empty fields, but for those at the end. */
static void split_cells(const char *line, char delimiter, fields *f) {
    split_columns(line, delimiter, WRAPPING, f);
    while (f->count && !f->items[f->count - 1].length) f->count--;
}

static bool take_header(reader *r, const fields *f, char delimiter) {
    int columns[3] = {-1, -1, -1};
    for (int i = f->count - 1; i >= 0; i--) {
        if (looks_numeric(f->items[i])) return false;
        if (axis_named(f->items[i]) >= 0) columns[axis_named(f->items[i])] = i;
    }
    if (columns[0] < 0 || columns[1] < 0 || columns[2] < 0) return false;
    memcpy(r->columns, columns, sizeof columns);
    r->experts_column = f->count;
    while (r->experts_column && !field_is(f->items[r->experts_column - 1], "experts"))
        r->experts_column--;
    r->width = f->count;
    r->delimiter = delimiter;
    return true;
}

static bool read_header(reader *r, const char *line, const fields *words) {
    fields columns;
    for (const char *delimiter = DELIMITERS; *delimiter; delimiter++) {
        split_cells(line, *delimiter, &columns);
        if (take_header(r, &columns, *delimiter)) return true;
    }
    return take_header(r, words, 0);
}

static nmm_status read_size(field f, int axis, int64_t *size) {
    const int64_t most = axis ? MAX_DIMENSION : MAX_M;
    if (parse_whole(f, most, size) && *size >= 1) return NMM_OK;
    return REFUSE("%c is \"%.*s\"; it must be a whole number from 1 to %lld", "MNK"[axis],
                  f.length < 40 ? f.length : 40, f.text, (long long)most);
}

static nmm_status read_experts(field f, int64_t *experts) {
    if (!f.length || parse_whole(f, MAX_EXPERTS, experts)) return NMM_OK;
    return REFUSE("experts is \"%.*s\"; it must be a whole number from 0 to %d",
                  f.length < 40 ? f.length : 40, f.text, MAX_EXPERTS);
}

/* Whether the words are M=77 N=640 K=768, in any order. */
static bool find_labelled(const fields *words, int columns[3]) {
    unsigned seen = 0;
    for (int i = 0; i < 6 && words->count == 6; i += 2) {
        int axis = axis_named(words->items[i]);
        if (axis < 0) return false;
        columns[axis] = i + 1;
        seen |= 1U << axis;
    }
    return seen == 7;
}

static nmm_status read_row(const reader *r, const char *line, const fields *words, shape *s) {
    fields by_delimiter;
    const fields *row = words;
    int columns[3];
    if (!find_labelled(words, columns)) {
        memcpy(columns, r->columns, sizeof columns);
        if (r->delimiter) split_cells(line, r->delimiter, &by_delimiter);
        if (r->delimiter && (r->width > 3 || by_delimiter.count == 3)) row = &by_delimiter;
        int needed = 1 + (int)larger(columns[0], larger(columns[1], columns[2]));
        if (r->width > 3 && (row->count < needed || row->count > r->width))
            return REFUSE("the row has %d columns, and the header %d", row->count, r->width);
        if (r->width <= 3 && row->count != 3)
            return REFUSE(
                "\"%.60s\" has %d value%s; a shape is three: M, N and K%s", line, row->count,
                row->count == 1 ? "" : "s",
                row->count > 3 ? ". Name more columns in a header, or start a comment with #" : "");
    }
    *s = (shape){0};
    if (r->experts_column && r->experts_column <= row->count)
        TRY(read_experts(row->items[r->experts_column - 1], &s->experts));
    TRY(read_size(row->items[columns[0]], 0, &s->m));
    TRY(read_size(row->items[columns[1]], 1, &s->n));
    return read_size(row->items[columns[2]], 2, &s->k);
}

/* A cell such as #N/A or #VALUE!, which must not hide its row as a comment would. */
static bool is_spreadsheet_error(const char *text) {
    size_t length = strspn(text + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0");
    bool marked = length > 2 && (text[1 + length] == '!' || text[1 + length] == '?');
    return marked || !strncmp(text, "#N/A", 4);
}

static char *find_comment(char *line) {
    bool quoted = false;
    for (; *line; line++) {
        if (*line == '"') quoted = !quoted;
        if (*line == '#' && !quoted && !is_spreadsheet_error(line)) return line;
    }
    return NULL;
}

static bool is_title(const fields *words) {
    int numbers = 0, led_by_digit = 0;
    for (const field *f = words->items; f < words->items + words->count; f++) {
        numbers += looks_numeric(*f) || (*f->text == '#' && is_spreadsheet_error(f->text));
        led_by_digit += is_digit(*f->text);
    }
    /* 16x4kx4k is meant as a shape. */
    if (words->count == 3 && led_by_digit == 3) return false;
    return numbers < 2 && numbers < words->count;
}

static bool is_labelled_as_total(const fields *words) {
    static const char *const labels[] = {"total", "totals", "subtotal", "sum", "average"};
    field label = words->items[words->count > 1 && field_is(words->items[0], "grand")];
    for (int i = 0; i < COUNT_OF(labels); i++)
        if (field_is(label, labels[i])) return true;
    return false;
}

/* A multiple of the first row is taken for the end of a series, such as 1024, 2048 and 3072. */
static bool ends_in_sums(const reader *r) {
    shape a = r->first, z = r->last, sums = r->sums;
    return r->rows > 2 && sums.m == 2 * z.m && sums.n == 2 * z.n && sums.k == 2 * z.k &&
           (z.m * a.n != z.n * a.m || z.k * a.n != z.n * a.k);
}

static nmm_status read_line(reader *r, char *line, shape_list *list) {
    char *comment = find_comment(line);
    if (comment) *comment++ = 0;
    fields words;
    split_words(line, &words);
    if (!words.count && comment) {
        /* NumPy writes its header as a comment. */
        split_words(comment, &words);
        if (words.count == 3) read_header(r, comment, &words);
        return NMM_OK;
    }
    if (!words.count || read_header(r, line, &words) || is_title(&words)) return NMM_OK;
    if (is_labelled_as_total(&words)) {
        fprintf(stderr, "note: %s, line %d: skipped, as a row of totals\n", r->source, r->line);
        return NMM_OK;
    }
    shape s;
    TRY(read_row(r, line, &words, &s));
    add_shape(list, s);
    if (!r->rows++) r->first = s;
    r->last = s;
    r->last_row_line = r->line;
    r->sums = (shape){r->sums.m + s.m, r->sums.n + s.n, r->sums.k + s.k};
    return NMM_OK;
}

static void replace_all(char *text, const char *from, char to) {
    size_t length = strlen(from);
    char *kept = text;
    while (*text) {
        bool found = !strncmp(text, from, length);
        if (found) *kept++ = to;
        else *kept++ = *text;
        text += found ? length : 1;
    }
    *kept = 0;
}

nmm_status parse_shapes(const char *source, const char *text, shape_list *list) {
    size_t bytes = strlen(text) + 1;
    char *rest = memcpy(temporary(bytes, 1), text, bytes);
    replace_all(rest, "\xEF\xBB\xBF", ' '); /* a byte-order mark */
    replace_all(rest, "\xC2\xA0", ' ');     /* a no-break space */
    replace_all(rest, "\xE2\x80\xAF", ' '); /* a narrow one */
    replace_all(rest, "\xC3\x97", 'x');     /* a multiplication sign */
    replace_all(rest, "\r\n", '\n');
    reader r = {.source = source, .line = strpbrk(rest, "\r\n") != NULL, .columns = {0, 1, 2}};
    shape_list found = {0};
    for (; rest; r.line++) {
        if (read_line(&r, strsep(&rest, "\r\n"), &found) == NMM_OK) continue;
        if (r.line) return fault_in_line(source, r.line);
        return REFUSE("%s: %s", source, nmm_last_error());
    }
    if (ends_in_sums(&r))
        return REFUSE("%s, line %d: it holds the totals of the rows above; remove it, or move it "
                      "up if it is a shape",
                      source, r.last_row_line);
    if (!found.count)
        return REFUSE("%s holds no shape; write one as MxNxK, such as 16x4096x4096", source);
    for (int i = 0; i < found.count; i++) add_shape(list, found.items[i]);
    return NMM_OK;
}
