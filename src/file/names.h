/* Lists that grow, and are then sorted and searched by name. */
#ifndef NMM_FILE_NAMES_H
#define NMM_FILE_NAMES_H

#include <stdbool.h>

#include "base/error.h"

/* How a message shows a name from a file, which may be of any length. */
#define NAME "%.200s"

typedef struct name_list {
    void *items; /* from malloc; each starts with its name, a `const char *` */
    size_t item_bytes, count, room;
} name_list;

#define LIST_OF(type) ((name_list){.item_bytes = sizeof(type)})
// NOLINTBEGIN(bugprone-macro-parentheses): a declarator
#define EACH_ITEM(type, item, list)                                                                \
    for (type *item = (list).items; item && item < (type *)(list).items + (list).count; item++)
// NOLINTEND(bugprone-macro-parentheses)

nmm_status add_item(name_list *list, const void *item);
/* Of items that share a name, it keeps the one whose name lies last in memory. */
void sort_by_name(name_list *list);
/* The item whose name is the first `length` bytes of `start`, and then `end`; or NULL. */
void *find_joined(const name_list *list, const char *start, size_t length, const char *end);
void *find_named(const name_list *list, const char *name);

/* Whether `name` ends in `suffix`. If so, sets `length` to that of the rest. */
bool ends_in(const char *name, const char *suffix, size_t *length);
/* If `status` is a failure, puts `kind` and `name` before its message. */
nmm_status blame(const char *kind, const char *name, nmm_status status);

#endif
