/* The three forms in which a fitted tree is saved. */
#ifndef NMM_FIT_WRITERS_H
#define NMM_FIT_WRITERS_H

#include "fit/regret.h"

/* Lines that say how the tree was fitted and how well it does, each after `prefix`. */
void write_summary(FILE *to, const char *prefix, const fitting *f);
void write_regret(FILE *to, const char *prefix, const fitting *f, bool blind);
/* The text that parse_tree() reads. */
void write_tree(FILE *to, const fitting *f);
/* A C file that needs nothing of the library, and makes the same choices. */
void write_c(FILE *to, const fitting *f);
/* An SVG map of the choices and their regret. */
void write_map(FILE *to, const fitting *f);

#endif
