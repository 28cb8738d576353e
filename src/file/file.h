/* The library's own file, as docs/file-format.md describes it. */
#ifndef NMM_FILE_FILE_H
#define NMM_FILE_FILE_H

#include "file/container.h"

#define VERSION_KEY "nibblemm.format_version"
#define LATEST_FILE_VERSION 2

struct nmm_file {
    char *path;
    container container;
    bool has_labels;   /* it is a state_dict: labels describe its weights, and not the metadata */
    name_list entries; /* of nmm_file_entry */
    char *names;       /* of those entries that the metadata names */
};

/* Fills `entries` from the container. */
nmm_status list_entries(nmm_file *file);
/* The name under which the entry's data lies. */
static inline const char *stored_name(const nmm_file_entry *e) {
    return e->tied_to ? e->tied_to : e->name;
}
/* If `status` is a failure, puts the path before its message. */
nmm_status blame_file(const char *path, nmm_status status);

#endif
