#include "cli/table.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static nmm_status cannot_write(const char *path) {
    return FAIL(NMM_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
}

static bool write_file(const char *path, const char *mode, const char *text, size_t bytes) {
    FILE *file = fopen(path, mode);
    if (!file) return false;
    bool written = fwrite(text, 1, bytes, file) == bytes;
    return !fclose(file) && written;
}

/* With no `text`, only tries whether it could. */
static nmm_status publish(const char *path, const char *text, size_t bytes) {
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && S_ISDIR(old.st_mode))
        return FAIL(NMM_IO_FAILED, "cannot write %s: it is a folder", path);
    if (exists && access(path, W_OK)) return cannot_write(path);
    struct stat shown;
    if (exists && !fstat(STDOUT_FILENO, &shown) && shown.st_dev == old.st_dev &&
        shown.st_ino == old.st_ino)
        return !text || fputs(text, stdout) >= 0 ? NMM_OK : cannot_write(path);
    /* A pipe or a terminal cannot be replaced. */
    if (exists && !S_ISREG(old.st_mode))
        return !text || write_file(path, "w", text, bytes) ? NMM_OK : cannot_write(path);

    char resolved[PATH_MAX], draft[PATH_MAX + 32];
    const char *target = realpath(path, resolved) ? resolved : path;
    snprintf(draft, sizeof draft, "%s.%ld.tmp", target, (long)getpid());
    bool done = write_file(draft, "wx", text ? text : "", bytes);
    if (done && exists) chmod(draft, old.st_mode & 0777);
    if (done && text) done = !rename(draft, target);
    nmm_status status = done ? NMM_OK : cannot_write(path);
    unlink(draft);
    return status;
}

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
    const char *quote = strchr(saved, ',') ? "\"" : "";
    fprintf(t->csv, "%s%s%s%c", quote, saved, quote, t->next ? ',' : '\n');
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

nmm_status table_close(table *t, bool complete) {
    nmm_status status = fclose(t->csv) ? NO_MEMORY("a table") : NMM_OK;
    if (status == NMM_OK && complete && t->path) status = publish(t->path, t->text, t->bytes);
    free(t->text);
    return status;
}
