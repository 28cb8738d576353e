/* The floor for M = 1: all threads read a buffer, as fast as they can. */
#include <stdlib.h>

#include "contender.h"

#define RUNS 4 /* that a thread reads side by side; one alone understates the bandwidth */
#define PREFETCH_LINES 48

typedef uint64_t line __attribute__((vector_size(64)));

typedef struct state {
    line *lines;
    int threads;
    volatile uint64_t checksum; /* keeps the reads alive */
} state;

static void run(const contender *c, int copy) {
    state *s = c->state;
    size_t count = c->weight_bytes / sizeof(line) / RUNS;
    const line *lines = s->lines + copy * count * RUNS;
    uint64_t checksum = 0;
#pragma omp parallel num_threads(s->threads) reduction(^ : checksum)
    {
        uint64_t sums[8] = {0};
#pragma omp for schedule(static) nowait
        for (size_t i = 0; i < count; i++) {
            for (int run = 0; run < RUNS; run++) {
                const line *next = &lines[run * count + i];
                __builtin_prefetch(next + PREFETCH_LINES);
                for (int word = 0; word < 8; word++) sums[word] ^= (*next)[word];
            }
        }
        for (int word = 0; word < 8; word++) checksum ^= sums[word];
    }
    s->checksum = checksum;
}

static void destroy(contender *c) {
    free(((state *)c->state)->lines);
    free(c->state);
}

contender read_memory(const workload *w) {
    state *s = allocate(sizeof *s);
    size_t bytes = (size_t)(w->n * w->k / 2) / (RUNS * sizeof(line)) * RUNS * sizeof(line);
    contender c = {"read only", NULL, bytes, copies_for(w, bytes), NULL, s, run, destroy};
    s->lines = replicate(&c, w->w);
    s->threads = w->threads;
    return c;
}
