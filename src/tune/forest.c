#include "tune/forest.h"

#include <dirent.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/files.h"
#include "core/context.h"
#include "format/format.h"

struct forest {
    int count;
    tree *trees[MAX_TREES];
};

static nmm_status add_tree(forest *f, const char *source, const char *bytes, size_t count) {
    if (f->count == MAX_TREES) return REFUSE("%s: there are over %d trees", source, MAX_TREES);
    tree *t = malloc(sizeof *t);
    if (!t) return NO_MEMORY("a tree");
    nmm_status status = parse_tree(source, bytes, count, t);
    if (status == NMM_OK) f->trees[f->count++] = t;
    else free(t);
    return status;
}

static nmm_status add_file(forest *f, const char *path) {
    blob file;
    TRY(read_whole_file(path, MAX_TREE_BYTES, &file));
    nmm_status status = add_tree(f, path, file.data, file.bytes);
    free(file.data);
    return status;
}

static int is_tree_file(const struct dirent *file) {
    const char *suffix = strrchr(file->d_name, '.');
    return suffix && !strcmp(suffix, ".tree");
}

static nmm_status add_path(forest *f, const char *path) {
    struct dirent **files;
    int count = scandir(path, &files, is_tree_file, alphasort);
    if (count < 0) return add_file(f, path);
    nmm_status status = count ? NMM_OK : REFUSE("%s holds no .tree file", path);
    for (int i = 0; i < count; i++) {
        char file[PATH_MAX + NAME_MAX + 2];
        (void)snprintf(file, sizeof file, "%s/%s", path, files[i]->d_name);
        if (status == NMM_OK) status = add_file(f, file);
        free(files[i]);
    }
    free((void *)files);
    return status;
}

nmm_status forest_create(const char *paths, forest **made) {
    if (!paths) return NMM_OK;
    *made = calloc(1, sizeof **made);
    char *copy = strdup(paths), *rest = copy;
    nmm_status status = *made && copy ? NMM_OK : NO_MEMORY("trees");
    while (status == NMM_OK && rest) {
        const char *path = strsep(&rest, ":");
        if (*path) status = add_path(*made, path);
    }
    free(copy);
    return status;
}

void forest_destroy(forest *f) {
    for (int i = 0; f && i < f->count; i++) free(f->trees[i]);
    free(f);
}

static forest shipped;

/* A test reads each of them, so only a lack of memory can leave one out. */
static void read_shipped(void) {
    shipped.count = 0; /* a child starts again if a fork fell in here */
    for (const char *const *text = shipped_trees; *text; text++)
        (void)add_tree(&shipped, "a shipped tree", *text, strlen(*text));
}

/* The order of the weights is that of how much each difference changes a kernel. */
static double scheme_distance(const char *scheme, uint32_t flags, const layout *l) {
    nmm_format format;
    layout fitted;
    if (parse_scheme(scheme, &format) != NMM_OK || format_layout(&format, &fitted) != NMM_OK)
        return INFINITY;
    fitted.by_quantize_x = (flags & QUANTIZE_X_FLAGS) != 0;
    if (fitted.by_quantize_x) fitted.x_codes = (int)x_codes_under(&format, flags);
    return 64 * (!fitted.x_codes != !l->x_codes) + 16 * (fitted.by_quantize_x != l->by_quantize_x) +
           8 * ((fitted.values >= VALUES_TABLE) != (l->values >= VALUES_TABLE)) +
           2 * abs(fitted.bits - l->bits) + 2 * (fitted.values != l->values) +
           (!fitted.group != !l->group) + 1.5 * (fitted.is_sparse != l->is_sparse) +
           0.5 * (fitted.x_codes != l->x_codes) + 0.25 * (fitted.group != l->group) +
           0.25 * (fitted.has_zeros != l->has_zeros) + 0.5 * (fitted.has_offsets != l->has_offsets);
}

/* A CPU's thread count must not sway the choice, since configs round differently. */
static int processors_for(const tree *t, const nmm_device_info *device) {
    return strcmp(device->device, "cpu") == 0 ? t->processors : device->processors;
}

static double distance(const tree *t, const nmm_device_info *device, const problem *p) {
    double scheme = INFINITY;
    for (int i = 0; i < t->scheme_count; i++)
        scheme = fmin(scheme, scheme_distance(t->schemes[i], t->flags, &p->layout));
    /* On a GPU a gate has configs of its own, and makes most others slower. */
    if ((p->operation.flags ^ t->flags) & NMM_GATED && strcmp(device->device, "cpu") != 0)
        return INFINITY;
    /* A tree for a fixed order knows too few configs for any other. */
    bool too_few = t->flags & NMM_BATCH_INVARIANT && !has_fixed_order(p);
    return scheme + 32 * too_few +
           (t->of_stacks == (p->layout.experts > 0) ? 0
            : t->of_stacks                          ? 48
                                                    : 6) +
           1.5 * (strcmp(t->arch, device->arch) != 0) +
           0.75 * (strcmp(t->model, device->model) != 0) +
           0.5 * operations_apart((operation){t->flags}, p->operation) +
           0.1 * fabs(log((double)t->processors / processors_for(t, device)));
}

extent extent_of(const tree *t, const nmm_context *context, const problem *p) {
    return extent_at(p, processors_for(t, &context->device));
}

const tree *nearest_tree(const nmm_context *context, const problem *p, const config_list *list) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_shipped);
    const forest *forests[] = {context->trees, &shipped};
    const tree *nearest = NULL;
    double least = INFINITY;
    for (int f = 0; f < COUNT_OF(forests); f++) {
        for (int i = 0; forests[f] && i < forests[f]->count; i++) {
            const tree *t = forests[f]->trees[i];
            double apart = distance(t, &context->device, p);
            if (apart < least &&
                tree_choose(t, extent_of(t, context, p), list->items, list->count) >= 0)
                least = apart, nearest = t;
        }
    }
    return nearest;
}
