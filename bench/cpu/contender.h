/* One way to compute the benchmark's product. A failure ends the program with a message. */
#ifndef BENCH_CONTENDER_H
#define BENCH_CONTENDER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct workload {
    int64_t m, n, k;
    const float *x, *w; /* from -1 to 1 */
    int threads;
    size_t rotation_bytes; /* copies of a weight fill this much, so that none stays in cache */
    const char *config;    /* nibblemm's; NULL for its own choice */
} workload;

typedef struct contender {
    const char *name, *note; /* the note may be NULL */
    size_t weight_bytes;
    int copies;
    const float *y; /* where run() leaves its result; NULL if it has none */
    void *state;
    void (*run)(const struct contender *c, int copy);
    void (*destroy)(struct contender *c);
} contender;

/* "+int8" after the scheme asks for quantize_x. */
contender with_nibblemm(const workload *w, const char *scheme);
/* It is repacked wherever ggml can do that on this CPU. */
contender with_ggml(const workload *w, const char *type_name);
contender with_openblas(const workload *w);
/* Computes nothing: it reads as many bytes as a 4-bit weight has. */
contender read_memory(const workload *w);

/* Each prints a line about its library. The first returns the size of the last-level cache. */
size_t describe_nibblemm(void);
void describe_ggml(void);
void describe_openblas(void);

#define MAX_BUSY 256
/* They start idle, and end with the program. */
void start_busy_processes(int wanted);
void set_busy(bool busy);
/* Lets no ordinary process take the cores of that many threads. It needs the right to do so. */
void set_real_time(int threads, bool real_time);

_Noreturn void die(const char *message);
void *allocate(size_t bytes);
int copies_for(const workload *w, size_t weight_bytes);
/* c->copies copies of c->weight_bytes bytes, one after another. */
void *replicate(const contender *c, const void *weight);

#endif
