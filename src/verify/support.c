#include "verify/support.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct temporary_block {
    struct temporary_block *older;
    max_align_t data[];
} temporary_block;

static _Thread_local temporary_block *newest;

void *temporary(size_t count, size_t size) {
    temporary_block *block = NULL;
    if (!size || count < SIZE_MAX / 2 / size) block = calloc(1, sizeof *block + count * size);
    if (!block) {
        fprintf(stderr, "nibblemm: out of host memory for %zu items of %zu bytes\n", count, size);
        _exit(1);
    }
    block->older = newest;
    newest = block;
    return block->data;
}

void *temporary_mark(void) { return newest; }

void temporary_release(void *mark) {
    while (newest != mark) {
        temporary_block *older = newest->older;
        free(newest);
        newest = older;
    }
}

/* SplitMix64. */
uint64_t random_bits(generator *g) {
    uint64_t z = g->state += 0x9E3779B97F4A7C15U;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
}

int64_t random_below(generator *g, int64_t limit) {
    return (int64_t)((random_bits(g) >> 32) * (uint64_t)limit >> 32);
}

float random_between(generator *g, float low, float high) {
    return low + (high - low) * ((float)(int32_t)(random_bits(g) >> 40) * 0x1p-24F);
}

uint64_t hash_text(const char *text) {
    generator g = {0};
    for (; *text; text++) g.state = random_bits(&g) + (unsigned char)*text;
    return random_bits(&g);
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int host_cores(void) {
    const int most = 32; /* each holds a compiler, and some device memory */
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    return cores < most ? cores : most;
}

typedef struct thread_task {
    pthread_t thread;
    void (*task)(void *, int32_t);
    void *argument;
    int32_t index;
    int started;
} thread_task;

static void *run_task(void *argument) {
    const thread_task *t = argument;
    t->task(t->argument, t->index);
    return NULL;
}

static void thread_for_each(void *pool, int32_t count, void (*task)(void *, int32_t),
                            void *argument) {
    (void)pool;
    void *mark = temporary_mark();
    thread_task *tasks = temporary((size_t)count, sizeof *tasks);
    for (int32_t i = 0; i < count; i++) {
        tasks[i] = (thread_task){.task = task, .argument = argument, .index = i};
        tasks[i].started = !pthread_create(&tasks[i].thread, NULL, run_task, &tasks[i]);
    }
    for (int32_t i = 0; i < count; i++) {
        if (tasks[i].started) pthread_join(tasks[i].thread, NULL);
        else task(argument, i);
    }
    temporary_release(mark);
}

nmm_status create_host_context(nmm_context **host) {
    nmm_context_options options = {.device = "cpu", .threads = 1, .parallel_for = thread_for_each};
    return nmm_context_create(&options, host);
}
