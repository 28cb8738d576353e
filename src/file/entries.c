/* What a file holds: its weights, its other tensors, and the names that are tied to those. */
#include <stdlib.h>
#include <string.h>

#include "file/descriptions.h"
#include "file/members.h"

#define SCHEME ".scheme"
#define TIE ".tied_to"

/* Copies the start of a key to `*names`, and moves that on. */
static const char *cut_name(char **names, const char *key, size_t length) {
    char *name = memcpy(*names, key, length);
    name[length] = '\0';
    *names += length + 1;
    return name;
}

static nmm_status add_weight(nmm_file *file, const nmm_file_entry *e, nmm_status described) {
    TRY(blame("weight", e->name, described));
    tensor *namesake = find_named(&file->container.tensors, e->name);
    if (namesake) namesake->is_claimed = true;
    return add_item(&file->entries, e);
}

/* A later release's member could change what a weight means, so it is never passed over. */
static nmm_status check_owner(const name_list *notes, const char *name) {
    const char *dot = strrchr(name, '.');
    if (!dot) return NMM_OK;
    size_t length = (size_t)(dot - name);
    if (find_joined(notes, name, length, SCHEME))
        return member_named(dot + 1, strlen(dot + 1))
                   ? NMM_OK
                   : REFUSE("it is a member that is unknown to this release");
    return find_joined(notes, name, length, ".k")
               ? REFUSE("the metadata has no scheme for its weight")
               : NMM_OK;
}

static nmm_status add_noted_weights(nmm_file *file, char **names) {
    const container *c = &file->container;
    EACH_ITEM(const tensor, t, c->tensors)
        TRY(blame("tensor", t->name, check_owner(&c->notes, t->name)));
    EACH_ITEM(const note, n, c->notes) {
        size_t length;
        if (!ends_in(n->key, SCHEME, &length)) continue;
        nmm_file_entry e = {cut_name(names, n->key, length)};
        TRY(add_weight(file, &e, describe_from_notes(file, n->value, &e)));
    }
    return NMM_OK;
}

static nmm_status add_labelled_weights(nmm_file *file) {
    file->has_labels = true;
    EACH_ITEM(const tensor, t, file->container.tensors) {
        nmm_file_entry e = {t->name};
        if (is_label(file, t)) TRY(add_weight(file, &e, describe_from_label(file, t, &e)));
    }
    if (file->entries.count) return NMM_OK;
    return REFUSE("it is not a nibblemm file: its metadata has no " VERSION_KEY
                  ", and no tensor is a weight's label");
}

static nmm_status add_tensors(nmm_file *file) {
    const container *c = &file->container;
    EACH_ITEM(const tensor, t, c->tensors) {
        nmm_file_entry e = {t->name,
                            .bytes = tensor_bytes(t),
                            .dtype_tag = t->type->tag,
                            .dtype = t->type->dtype,
                            .axes = t->axes,
                            .shape = shape_of(c, t)};
        if (!t->is_claimed) TRY(add_item(&file->entries, &e));
    }
    return NMM_OK;
}

/* A tie to no stored entry is ignored, and so is one that would hide an entry. */
static nmm_status add_ties(nmm_file *file, char **names) {
    const size_t stored_count = file->entries.count;
    EACH_ITEM(const note, n, file->container.notes) {
        size_t length;
        if (!ends_in(n->key, TIE, &length)) continue;
        name_list stored = file->entries;
        stored.count = stored_count; /* the part that is sorted */
        const nmm_file_entry *first = find_named(&stored, n->value);
        if (!first || find_joined(&stored, n->key, length, "")) continue;
        nmm_file_entry tied = *first;
        tied.name = cut_name(names, n->key, length);
        tied.tied_to = first->name;
        TRY(add_item(&file->entries, &tied));
    }
    if (file->entries.count > stored_count) sort_by_name(&file->entries);
    return NMM_OK;
}

nmm_status list_entries(nmm_file *file) {
    const name_list *notes = &file->container.notes;
    const note *version = find_named(notes, VERSION_KEY);
    if (version) TRY(check_version(version->value));
    size_t name_bytes = 1;
    EACH_ITEM(const note, n, *notes) name_bytes += strlen(n->key);
    char *names = file->names = malloc(name_bytes);
    if (!names) return NO_MEMORY("the names in a file");
    file->entries = LIST_OF(nmm_file_entry);
    TRY(version ? add_noted_weights(file, &names) : add_labelled_weights(file));
    TRY(add_tensors(file));
    sort_by_name(&file->entries);
    return add_ties(file, &names);
}
