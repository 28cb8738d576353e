#include "tune/host.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "core/context.h"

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
    thread_task *tasks = calloc((size_t)count, sizeof *tasks);
    for (int32_t i = 0; i < count && tasks; i++) {
        tasks[i] = (thread_task){.task = task, .argument = argument, .index = i};
        tasks[i].started = !pthread_create(&tasks[i].thread, NULL, run_task, &tasks[i]);
    }
    for (int32_t i = 0; i < count; i++) {
        if (tasks && tasks[i].started) pthread_join(tasks[i].thread, NULL);
        else task(argument, i);
    }
    free(tasks);
}

void run_on_threads(int threads, int64_t items, parallel_item run, void *argument) {
    parallel_run(&(nmm_context){.parallel_for = thread_for_each}, threads, items, run, argument);
}

nmm_status create_host_context(nmm_context **host) {
    nmm_context_options options = {.device = "cpu", .threads = 1, .parallel_for = thread_for_each};
    return nmm_context_create(&options, host);
}
