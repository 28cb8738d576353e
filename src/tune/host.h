/* What measuring needs of the host: random numbers, a clock and threads. */
#ifndef NMM_TUNE_HOST_H
#define NMM_TUNE_HOST_H

#include "core/clock.h"
#include "core/parallel.h"

typedef struct generator {
    uint64_t state;
} generator;

uint64_t random_bits(generator *g);
int64_t random_below(generator *g, int64_t limit);
float random_between(generator *g, float low, float high);
uint64_t hash_text(const char *text);

int host_cores(void);

/* As parallel_run(), on plain threads that last no longer than the call. */
void run_on_threads(int threads, int64_t items, parallel_item run, void *argument);
/* A CPU context whose own calls stay on the calling thread, while parallel_run() on it starts
 * plain threads. Those may use OpenMP in turn, which a nested OpenMP loop would not. */
nmm_status create_host_context(nmm_context **host);

#endif
