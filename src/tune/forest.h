/* The trees that a context can choose by: the caller's, and those that the library ships. */
#ifndef NMM_TUNE_FOREST_H
#define NMM_TUNE_FOREST_H

#include "tune/tree.h"

#define MAX_TREES 256

typedef struct forest forest;

/* `paths` are files and folders, joined by colons; it may be NULL. Destroy it even on failure. */
nmm_status forest_create(const char *paths, forest **made);
void forest_destroy(forest *f);

/* Among the trees that know a config that suits the problem, the one that was fitted on the most
 * similar scheme and device. NULL if there is none. */
const tree *nearest_tree(const nmm_context *context, const problem *p, const config_list *list);
extent extent_of(const tree *t, const nmm_context *context, const problem *p);

/* The shipped trees' text, which the build takes from trees/. NULL ends the list. */
extern const char *const shipped_trees[];

#endif
