#include "file/names.h"

#include <stdlib.h>
#include <string.h>

static char *item_at(const name_list *list, size_t index) {
    return (char *)list->items + index * list->item_bytes;
}

static const char *name_of(const void *item) { return *(const char *const *)item; }

nmm_status add_item(name_list *list, const void *item) {
    if (list->count == list->room) {
        size_t room = 2 * list->room + 16;
        void *grown = realloc(list->items, room * list->item_bytes);
        if (!grown) return NO_MEMORY("the contents of a file");
        list->items = grown;
        list->room = room;
    }
    memcpy(item_at(list, list->count++), item, list->item_bytes);
    return NMM_OK;
}

static int compare_items(const void *a, const void *b) {
    int order = strcmp(name_of(a), name_of(b));
    uintptr_t left = (uintptr_t)name_of(a), right = (uintptr_t)name_of(b);
    return order ? order : (left > right) - (left < right);
}

void sort_by_name(name_list *list) {
    if (!list->count) return;
    qsort(list->items, list->count, list->item_bytes, compare_items);
    size_t last = 0;
    for (size_t i = 1; i < list->count; i++) {
        last += strcmp(name_of(item_at(list, last)), name_of(item_at(list, i))) != 0;
        memmove(item_at(list, last), item_at(list, i), list->item_bytes);
    }
    list->count = last + 1;
}

typedef struct joined_name {
    const char *start, *end;
    size_t length;
} joined_name;

static int compare_joined(const void *key, const void *item) {
    const joined_name *wanted = key;
    int order = strncmp(wanted->start, name_of(item), wanted->length);
    return order ? order : strcmp(wanted->end, name_of(item) + wanted->length);
}

void *find_joined(const name_list *list, const char *start, size_t length, const char *end) {
    if (!list->count) return NULL;
    return bsearch(&(joined_name){start, end, length}, list->items, list->count, list->item_bytes,
                   compare_joined);
}

void *find_named(const name_list *list, const char *name) { return find_joined(list, "", 0, name); }

bool ends_in(const char *name, const char *suffix, size_t *length) {
    size_t whole = strlen(name), tail = strlen(suffix);
    if (whole < tail || strcmp(name + whole - tail, suffix) != 0) return false;
    *length = whole - tail;
    return true;
}

nmm_status blame(const char *kind, const char *name, nmm_status status) {
    if (status == NMM_OK) return status;
    return FAIL(status, "the %s \"" NAME "\": %s", kind, name, nmm_last_error());
}
