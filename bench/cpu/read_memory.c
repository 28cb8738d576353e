/* The floor for M = 1: all threads read a buffer from end to end. */
#include <stdlib.h>

#include "contender.h"

#define PREFETCH_LINES 32

typedef uint64_t line __attribute__((vector_size(64)));

typedef struct state {
    line *lines;
    int threads;
    volatile uint64_t checksum; /* keeps the reads alive */
} state;

static void run(const contender *c, int copy) {
    state *s = c->state;
    size_t count = c->weight_bytes / sizeof(line);
    const line *lines = s->lines + copy * count;
    uint64_t checksum = 0;
#pragma omp parallel num_threads(s->threads) reduction(^ : checksum)
    {
        uint64_t sums[8] = {0};
#pragma omp for schedule(static) nowait
        for (size_t i = 0; i < count; i++) {
            __builtin_prefetch(&lines[i] + PREFETCH_LINES);
            for (int word = 0; word < 8; word++) sums[word] ^= lines[i][word];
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
    size_t bytes = (size_t)(w->n * w->k / 2) / sizeof(line) * sizeof(line);
    contender c = {"read only", bytes, copies_for(w, bytes), NULL, s, run, destroy};
    s->lines = replicate(&c, w->w);
    s->threads = w->threads;
    return c;
}
