#include <stdlib.h>

#include "base/archive.h"
#include "base/files.h"
#include "cli/bundle.h"
#include "support/publish.h"
#include "tune/winners.h"

typedef struct tally {
    int count;
    size_t bytes;
} tally;

static void add_to_tally(void *argument, const store_entry *entry) {
    tally *t = argument;
    t->count++;
    t->bytes += entry->bytes;
}

typedef struct listing {
    char **lines;
    int count, capacity;
} listing;

/* Each line is the key, whose first line names the device, and then the winner. */
static void add_winner(void *argument, const store_entry *entry) {
    listing *l = argument;
    winner w;
    if (l->count == l->capacity || !parse_winner(entry->value, entry->value_bytes, &w)) return;
    char *line = l->lines[l->count++] = temporary(2, WINNER_KEY_BYTES);
    snprintf(line, (size_t)2 * WINNER_KEY_BYTES, "%.*s: %s, %.2f us", WINNER_KEY_BYTES, entry->key,
             w.config, w.microseconds);
    for (char *c = line; *c; c++)
        if (*c != '\n' && (*c < ' ' || *c > '~')) *c = '?';
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static nmm_status list_cache(const char *root, const char *unused) {
    (void)unused;
    tally kernels = {0}, winners = {0};
    store_visit(root, KERNELS_SHELF, add_to_tally, &kernels);
    store_visit(root, WINNERS_SHELF, add_to_tally, &winners);
    printf("%s: %d kernels in %.1f MB, and %d winners\n", root, kernels.count,
           (double)kernels.bytes / 1e6, winners.count);
    listing l = {(char **)temporary((size_t)winners.count, sizeof(char *)), 0, winners.count};
    store_visit(root, WINNERS_SHELF, add_winner, &l);
    qsort((void *)l.lines, (size_t)l.count, sizeof *l.lines, by_text);
    for (int i = 0; i < l.count; i++) {
        const char *line = l.lines[i];
        size_t device = strcspn(line, "\n");
        if (!i || strncmp(line, l.lines[i - 1], device + 1) != 0)
            printf("%.*s\n", (int)device, line);
        if (line[device]) printf("  %s\n", line + device + 1);
    }
    return NMM_OK;
}

static nmm_status export_cache(const char *root, const char *path) {
    blob bytes;
    int entries;
    TRY(make_archive(root, &bytes, &entries));
    nmm_status status = publish(path, bytes.data, bytes.bytes);
    free(bytes.data);
    if (status == NMM_OK) fprintf(stderr, "exported %d entries to %s\n", entries, path);
    return status;
}

static nmm_status import_cache(const char *root, const char *path) {
    blob file;
    archive a;
    TRY(read_whole_file(path, MAX_ARCHIVE_BYTES, &file));
    nmm_status status = parse_archive(path, file.data, file.bytes, &a);
    for (int i = 0; status == NMM_OK && i < a.count; i++) {
        const store_entry *e = &a.items[i].entry;
        if (!store_write(root, a.items[i].shelf, e->key, (blob){(void *)e->value, e->value_bytes}))
            status = FAIL(NMM_IO_FAILED, "cannot write to the cache at %s: %m", root);
    }
    if (status == NMM_OK) printf("imported %d entries into %s\n", a.count, root);
    free(a.items);
    free(file.data);
    return status;
}

static nmm_status clear_cache(const char *root, const char *shelf) {
    int removed = 0, shelves = 0;
    for (int i = 0; i < SHELVES; i++) {
        if (shelf && strcmp(shelf, store_shelves[i]) != 0) continue;
        shelves++;
        if (!store_clear(root, store_shelves[i], &removed))
            return FAIL(NMM_IO_FAILED, "cannot clear the cache at %s: %m", root);
    }
    if (!shelves) return REFUSE("cache clear takes kernels, winners or nothing, not \"%s\"", shelf);
    printf("removed %d entries from %s\n", removed, root);
    return NMM_OK;
}

static const struct action {
    const char *name, *usage;
    int fewest_words, most_words;
    nmm_status (*run)(const char *root, const char *word);
} actions[] = {{"list", "", 1, 1, list_cache},
               {"export", " FILE", 2, 2, export_cache},
               {"import", " FILE", 2, 2, import_cache},
               {"clear", " [kernels|winners]", 1, 2, clear_cache}};

static nmm_status run_cache(settings *s) {
    const char *name = s->word_count ? s->words[0] : "";
    if (!strcmp(name, "build")) return build_bundle(s);
    for (const struct action *a = actions; a < actions + COUNT_OF(actions); a++) {
        if (strcmp(name, a->name) != 0) continue;
        if (s->given || s->word_count < a->fewest_words || s->word_count > a->most_words)
            return REFUSE("usage: nibblemm cache %s%s", a->name, a->usage);
        nmm_context *host;
        TRY(nmm_context_create(&(nmm_context_options){.device = "cpu"}, &host));
        nmm_status status =
            host->cache_dir ? a->run(host->cache_dir, s->word_count > 1 ? s->words[1] : NULL)
                            : REFUSE("there is no cache; NIBBLEMM_CACHE_DIR names a folder for it");
        nmm_context_destroy(host);
        return status;
    }
    return REFUSE(
        "cache needs one of list, export, import, clear and build; see nibblemm cache --help");
}

const command cache_command = {
    .name = "cache",
    .words = "ACTION",
    .summary = "list, carry and clear compiled kernels and winners, or build a bundle",
    .description =
        "  list                     the winners, and how many kernels there are\n"
        "  export FILE              all of them, into one file\n"
        "  import FILE              adds such a file; it holds code, so trust where it came from\n"
        "  clear [kernels|winners]\n"
        "  build                    compiles for --arch, with no GPU, into the folder --out\n\n"
        "With NIBBLEMM_CACHE_DIR at that folder, the schemes run where there is no NVRTC. It\n"
        "gets the configs that the trees choose: for --shapes, or else for any shape. Only\n"
        "build takes options.\n",
    .flags = (SHARED_FLAGS & ~(FLAG_DEVICE | FLAG_CSV)) | FLAG_TREES | FLAG_OUT | FLAG_FEATURES |
             FLAG_EXPERTS,
    .run = run_cache};
