#include "core/parallel.h"

#include <pthread.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "core/context.h"

typedef struct loop {
    atomic_llong next;
    int64_t items;
    parallel_item run;
    void *argument;
} loop;

/* libgomp's pool does not survive fork, and a child that used it would hang. */
static bool in_forked_child;
static void note_fork(void) { in_forked_child = true; }
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

int parallel_threads(const nmm_context *context) {
    int threads = atomic_load_explicit(&context->threads, memory_order_relaxed);
    if (context->parallel_for)
        return threads ? threads : (int)smaller(sysconf(_SC_NPROCESSORS_ONLN), MAX_THREADS);
#ifdef _OPENMP
    if (!in_forked_child) return threads ? threads : omp_get_max_threads();
#endif
    return 1;
}

static void work(void *argument, int32_t worker) {
    loop *l = argument;
    for (;;) {
        int64_t item = atomic_fetch_add_explicit(&l->next, 1, memory_order_relaxed);
        if (item >= l->items) return;
        l->run(l->argument, item, worker);
    }
}

void parallel_run(const nmm_context *context, int workers, int64_t items, parallel_item run,
                  void *argument) {
    loop l = {.items = items, .run = run, .argument = argument};
    workers = (int)smaller(workers, items);
    if (workers > 1 && context->parallel_for) {
        context->parallel_for(context->pool, workers, work, &l);
        return;
    }
#ifdef _OPENMP
    if (workers > 1 && !in_forked_child) {
#pragma omp parallel num_threads(workers)
        work(&l, omp_get_thread_num());
        return;
    }
#endif
    work(&l, 0);
}
