/* What the tester and the command share: host memory, random numbers, a clock and threads. */
#ifndef NMM_VERIFY_SUPPORT_H
#define NMM_VERIFY_SUPPORT_H

#include "nibblemm.h"

/* Zeroed memory that belongs to this thread until it releases an earlier mark. Exits if there is
 * none, which is why this is no part of the library. */
void *temporary(size_t count, size_t size) __attribute__((returns_nonnull));
void *temporary_mark(void);
void temporary_release(void *mark);

typedef struct generator {
    uint64_t state;
} generator;

uint64_t random_bits(generator *g);
int64_t random_below(generator *g, int64_t limit);
float random_between(generator *g, float low, float high);
uint64_t hash_text(const char *text);

double seconds_now(void);
int host_cores(void);

/* A CPU context whose own calls stay on the calling thread, while parallel_run() on it starts
 * plain threads. Those may use OpenMP in turn, which a nested OpenMP loop would not. */
nmm_status create_host_context(nmm_context **host);

#endif
