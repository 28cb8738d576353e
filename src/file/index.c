/* The index of a checkpoint in several files: JSON whose "weight_map" gives each tensor's shard. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "file/container.h"
#include "file/json.h"

static nmm_status read_place(json *j, const char *key, void *places) {
    note place = {key};
    TRY(blame("tensor", key, json_string(j, &place.value)));
    if (strchr(place.value, '/'))
        return REFUSE("the shard \"" NAME "\" must lie beside the index", place.value);
    return add_within_limit(places, &place, "tensors");
}

static nmm_status read_member(json *j, const char *key, void *places) {
    return strcmp(key, "weight_map") != 0 ? json_skip(j) : json_object(j, read_place, places);
}

static nmm_status open_beside(const char *index, const char *name, container *shard) {
    const char *slash = strrchr(index, '/');
    char *path;
    if (asprintf(&path, "%.*s%s", slash ? (int)(slash + 1 - index) : 0, index, name) < 0)
        return NO_MEMORY("a path");
    nmm_status status = open_container(path, shard);
    free(path);
    return status;
}

static nmm_status open_shards(const char *path, const name_list *names, container *c) {
    if (!names->count) return REFUSE("it is no index of shards: its weight_map names no tensor");
    if (names->count > MAX_SHARDS)
        return REFUSE("it has too many shards; the limit is %d", MAX_SHARDS);
    c->shards = calloc(names->count, sizeof *c->shards);
    if (!c->shards) return NO_MEMORY("the shards of a file");
    EACH_ITEM(const char *const, name, *names) {
        container *shard = &c->shards[c->shard_count++];
        shard->descriptor = -1;
        TRY(blame("shard", *name, open_beside(path, *name, shard)));
    }
    return NMM_OK;
}

static nmm_status gather(const char *path, name_list *places, name_list *names, container *c) {
    json j = {c->header, c->header, c->header + c->data_at};
    TRY(json_object(&j, read_member, places));
    TRY(json_finish(&j));
    sort_by_name(places);
    EACH_ITEM(const note, place, *places) TRY(add_item(names, &place->value));
    sort_by_name(names);
    TRY(open_shards(path, names, c));
    EACH_ITEM(const note, place, *places) {
        const char **name = find_named(names, place->value);
        const container *shard = &c->shards[name - (const char **)names->items];
        const tensor *found = find_named(&shard->tensors, place->key);
        if (!found)
            return REFUSE("the shard \"" NAME "\" lacks the tensor \"" NAME "\"", *name,
                          place->key);
        tensor t = *found;
        t.shard = shard;
        TRY(add_item(&c->tensors, &t));
    }
    return NMM_OK;
}

nmm_status open_index(const char *path, container *c) {
    int64_t bytes = 0;
    TRY(open_regular_file(path, c, &bytes));
    TRY(read_header_text(c, 0, (uint64_t)bytes));
    name_list places = LIST_OF(note), names = LIST_OF(const char *);
    nmm_status status = gather(path, &places, &names, c);
    free(places.items);
    free(names.items);
    return status;
}
