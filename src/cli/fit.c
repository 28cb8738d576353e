#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/text.h"
#include "cli/command.h"
#include "fit/writers.h"
#include "format/format.h"
#include "support/publish.h"

#define DEFAULT_TOLERANCE 0.25 /* percent */
#define DEFAULT_CONFIGS 40
#define DEFAULT_LEAVES 4

/* Whether another tree's device differs in its number of processors alone. */
static bool has_namesake(const sweep_rows *rows, sweep_setup setup) {
    int own = setup.processors;
    for (const sweep_row *row = rows->items; row < rows->items + rows->count; row++) {
        setup.processors = row->setup->processors;
        if (setup.processors != own && same_device(row->setup, &setup)) return true;
    }
    return false;
}

/* Such as "h100-80gb-hbm3-sm_90a-w4a8". */
static void append_stem(text *path, const tree *t) {
    const char *model = t->model + (strncmp(t->model, "NVIDIA ", 7) ? 0 : 7);
    for (const char *c = model; *c; c++) {
        if (!isalnum((unsigned char)*c)) continue;
        append(path, "%c%s", tolower((unsigned char)*c), isalnum((unsigned char)c[1]) ? "" : "-");
    }
    append(path, "%s-%s", t->arch, t->schemes[0]);
    if (t->of_stacks) append(path, "-stacks");
    for (int i = 0; feature_at(i); i++)
        if (t->flags & feature_at(i)->flag) append(path, "-%s", feature_at(i)->tag);
}

static nmm_status save(const char *folder, const char *tag, const char *suffix, const fitting *f,
                       void (*write)(FILE *, const fitting *)) {
    char path[PATH_MAX], *contents;
    text name = text_in(path, sizeof path);
    append(&name, "%s/", folder);
    append_stem(&name, &f->tree);
    append(&name, "%s%s", tag, suffix);
    if (name.cut) return REFUSE("--out: the path is too long");
    size_t bytes;
    FILE *memory = open_memstream(&contents, &bytes);
    if (!memory) return NO_MEMORY("a tree");
    write(memory, f);
    nmm_status status = fclose(memory) ? NO_MEMORY("a tree") : publish(path, contents, bytes);
    free(contents);
    if (status == NMM_OK) printf("  wrote %s\n", path);
    return status;
}

static nmm_status fit_one(const settings *s, const sweep_rows *rows, dataset *d) {
    fit_rules rules = {(s->given & FLAG_TOLERANCE ? s->tolerance : DEFAULT_TOLERANCE) / 100,
                       s->most_configs ? s->most_configs : DEFAULT_CONFIGS,
                       s->most_leaves ? s->most_leaves : DEFAULT_LEAVES};
    for (int i = 0; i < d->scheme_count; i++) printf("%s%s", i ? ", " : "", d->schemes[i]);
    if (*d->setup->model) printf(" on %s, %s", d->setup->model, d->setup->arch);
    printf("\n");
    fitting *f = temporary(1, sizeof *f);
    TRY(gather_dataset(rows, d));
    TRY(fit_and_test(d, rules, s->shapes.items, s->shapes.count, f));
    write_summary(stdout, "  ", f);
    if (!s->out) return NMM_OK;
    for (int i = 0; i < d->scheme_count; i++) {
        nmm_format format;
        if (parse_scheme(d->schemes[i], &format) == NMM_OK) continue;
        printf("  not written, as the library has no scheme %s\n", d->schemes[i]);
        return NMM_OK;
    }
    char tag[16] = "";
    if (has_namesake(rows, *d->setup)) snprintf(tag, sizeof tag, "-p%d", d->setup->processors);
    TRY(save(s->out, tag, ".tree", f, write_tree));
    TRY(save(s->out, tag, ".c", f, write_c));
    return save(s->out, tag, ".svg", f, write_map);
}

static bool is_named(const char *const *names, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (!strcmp(names[i], name)) return true;
    return false;
}

/* The wanted schemes that the rows hold for one device. */
static nmm_status find_schemes(const settings *s, const sweep_rows *rows, const sweep_setup *setup,
                               const char **schemes, int *count) {
    for (const sweep_row *row = rows->items; row < rows->items + rows->count; row++) {
        if (!same_device(row->setup, setup) || is_named(schemes, *count, row->scheme) ||
            (s->scheme_count && !is_named(s->schemes, s->scheme_count, row->scheme)))
            continue;
        int most = s->given & FLAG_SHARE ? MAX_TREE_SCHEMES : MAX_SCHEMES;
        if (*count == most) return REFUSE("at most %d schemes fit; name some with --scheme", most);
        schemes[(*count)++] = row->scheme;
    }
    return NMM_OK;
}

static nmm_status fit_device(const settings *s, const sweep_rows *rows, const sweep_setup *setup,
                             int *trees) {
    const char *schemes[MAX_SCHEMES];
    int count = 0;
    TRY(find_schemes(s, rows, setup, schemes, &count));
    int in_each = s->given & FLAG_SHARE ? count : 1;
    for (int i = 0; i < count; i += in_each, ++*trees) {
        void *mark = temporary_mark();
        dataset *d = temporary(1, sizeof *d);
        *d = (dataset){.setup = setup, .scheme_count = in_each};
        for (int j = 0; j < in_each; j++) d->schemes[j] = schemes[i + j];
        TRY(fit_one(s, rows, d));
        temporary_release(mark);
    }
    return NMM_OK;
}

static nmm_status run_fit(settings *s) {
    if (!s->word_count) return REFUSE("fit needs the files of a sweep: nibblemm fit FILE...");
    sweep_rows rows = {0};
    for (int i = 0; i < s->word_count; i++) TRY(load_sweep(s->words[i], &rows));
    if (s->out && mkdir(s->out, 0777) != 0 && errno != EEXIST)
        return FAIL(NMM_IO_FAILED, "cannot make the folder %s: %m", s->out);
    const sweep_setup **done = (const sweep_setup **)temporary(MAX_SWEEP_NAMES, sizeof(void *));
    int devices = 0, trees = 0;
    bool mixed = false;
    for (const sweep_row *row = rows.items; row < rows.items + rows.count; row++) {
        int at = 0;
        while (at < devices && !same_device(done[at], row->setup)) at++;
        if (at == devices) TRY(fit_device(s, &rows, done[devices++] = row->setup, &trees));
        mixed |= strcmp(done[at]->kernels, row->setup->kernels) != 0;
    }
    if (mixed) printf("warning: these times are of several versions of the kernels\n");
    return trees ? NMM_OK
                 : REFUSE("the files hold no times%s", s->scheme_count ? " of those schemes" : "");
}

const command fit_command = {
    .name = "fit",
    .words = "FILE...",
    .summary = "prune the configs of a sweep, and fit a decision tree",
    .description =
        "Merges the files of sweeps. For each device and scheme, it keeps the few configs that\n"
        "cover the shapes, fits a tree that loses the least time, and reports how far behind\n"
        "the best it is on layers that it never saw: those of --hold-out, or else each quarter\n"
        "in turn.\n\n"
        "--out gets a .tree file, which --trees and NIBBLEMM_TREES load; the same tree as C;\n"
        "and an SVG map of its choices and their regret.\n",
    .flags = FLAG_SCHEME | FLAG_HOLD_OUT | FLAG_SHARE | FLAG_TOLERANCE | FLAG_KEEP | FLAG_LEAVES |
             FLAG_OUT,
    .run = run_fit};
