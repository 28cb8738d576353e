/* The configs that --config asks for, at one problem. */
#ifndef NMM_CLI_CANDIDATES_H
#define NMM_CLI_CANDIDATES_H

#include "cli/command.h"

typedef struct candidates {
    config *items; /* in temporary memory */
    int count;
    int chosen;       /* the one that the library would run; -1 if it is not among them */
    char reason[128]; /* for that one */
} candidates;

bool wants_best(const settings *s);
/* Compiles nothing. With `suited_only`, a pattern leaves out the configs that do not suit M. */
nmm_status list_candidates(const settings *s, nmm_context *device, const nmm_problem *wanted,
                           bool suited_only, candidates *found);

#endif
