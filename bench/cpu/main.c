/* Times nibblemm's schemes beside ggml, OpenBLAS and a bare read of memory, in turns. */
#include <getopt.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "contender.h"

#define MAX_CHOICES 32
#define TURN_SECONDS 0.15
#define BATCH_SECONDS 0.003
#define PAUSE_MICROSECONDS 120000 /* lets the last contender's threads stop spinning */
#define MAX_ERROR 0.75            /* above any scheme's rounding, and below a wrong product */

/* After these come ggml's types, and then the schemes. */
enum { READ, OPENBLAS, BASELINES, MAX_CONTENDERS = BASELINES + 2 * MAX_CHOICES };

static const char usage[] =
    "usage: versus [--scheme NAME[+int8]]... [--ggml TYPE]... [--shape MxNxK]... "
    "[--threads N] [--rounds N] [--config NAME] [--busy PROCESSES] [--real-time]";

typedef struct options {
    const char *schemes[MAX_CHOICES], *types[MAX_CHOICES], *shapes[MAX_CHOICES], *config;
    int scheme_count, type_count, shape_count, threads, rounds, busy;
    bool real_time;
} options;

void die(const char *message) {
    (void)fprintf(stderr, "%s\n", message);
    exit(1);
}

void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 64, bytes + 1) != 0) die("out of memory");
    return memset(memory, 0, bytes);
}

int copies_for(const workload *w, size_t weight_bytes) {
    return (int)((w->rotation_bytes + weight_bytes - 1) / weight_bytes);
}

void *replicate(const contender *c, const void *weight) {
    char *copies = allocate(c->copies * c->weight_bytes);
    for (int i = 0; i < c->copies; i++)
        memcpy(copies + i * c->weight_bytes, weight, c->weight_bytes);
    return copies;
}

static float *random_floats(int64_t count, uint64_t seed) {
    float *values = allocate(count * sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        values[i] = (float)(seed >> 40) / (float)(1 << 23) - 1;
    }
    return values;
}

static double relative_error(const float *y, const float *truth, int64_t count) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < count; i++) {
        error += pow((double)y[i] - truth[i], 2);
        norm += pow(truth[i], 2);
    }
    return sqrt(error / norm);
}

typedef struct timing {
    double best, total; /* seconds: a call in the fastest batch, and all calls together */
    int calls;
} timing;

static void take_turn(const contender *c, bool busy, timing *t) {
    usleep(PAUSE_MICROSECONDS);
    set_busy(busy);
    double turn_start = omp_get_wtime(), now = turn_start;
    while (now - turn_start < TURN_SECONDS) {
        double start = now;
        int calls = 0;
        for (; now - start < BATCH_SECONDS; calls++, now = omp_get_wtime())
            c->run(c, t->calls++ % c->copies);
        t->best = t->best ? fmin(t->best, (now - start) / calls) : (now - start) / calls;
    }
    t->total += now - turn_start;
    set_busy(false);
}

static double mean(timing t) { return t.total / t.calls; }

static void compare(const options *o, workload w) {
    w.x = random_floats(w.m * w.k, 1);
    w.w = random_floats(w.n * w.k, 2);
    contender all[MAX_CONTENDERS] = {read_memory(&w), with_openblas(&w)};
    int count = BASELINES;
    for (int i = 0; i < o->type_count; i++) all[count++] = with_ggml(&w, o->types[i]);
    for (int i = 0; i < o->scheme_count; i++) all[count++] = with_nibblemm(&w, o->schemes[i]);

    timing times[MAX_CONTENDERS] = {0}, busy[MAX_CONTENDERS] = {0};
    for (int round = 0; round < o->rounds; round++) {
        for (int i = 0; i < count; i++) {
            if (o->real_time) set_real_time(o->threads, true);
            take_turn(&all[i], false, &times[i]);
            if (o->real_time) set_real_time(o->threads, false);
            if (o->busy) take_turn(&all[i], true, &busy[i]);
        }
    }

    printf("\n%lldx%lldx%lld\n%-25s %9s %9s %7s %7s %7s", (long long)w.m, (long long)w.n,
           (long long)w.k, "", "best ms", "mean ms", "GB/s", "of read", "error");
    for (int peer = OPENBLAS; peer < BASELINES + o->type_count; peer++)
        printf("  x %-6s", all[peer].name);
    printf("%s\n", o->busy ? "  busy: mean ms  slowdown" : "");
    double read_rate = (double)all[READ].weight_bytes / times[READ].best;
    for (int i = 0; i < count; i++) {
        double best = times[i].best, rate = (double)all[i].weight_bytes / best;
        double error = all[i].y ? relative_error(all[i].y, all[OPENBLAS].y, w.m * w.n) : 0;
        printf("%s %-*s %9.3f %9.3f %7.1f %6.0f%% %7.3f  ", all[i].name,
               24 - (int)strlen(all[i].name), all[i].note ? all[i].note : "", best * 1e3,
               mean(times[i]) * 1e3, rate / 1e9, rate / read_rate * 100, error);
        for (int peer = OPENBLAS; peer < BASELINES + o->type_count; peer++)
            printf("%10.2f", times[peer].best / best);
        if (o->busy) printf(" %14.3f %9.2f", mean(busy[i]) * 1e3, mean(busy[i]) / mean(times[i]));
        printf("\n");
        if (!(error < MAX_ERROR)) die("that result is wrong");
    }
    (void)fflush(stdout);
    for (int i = 0; i < count; i++) all[i].destroy(&all[i]);
    free((void *)w.x);
    free((void *)w.w);
}

/* Reads a positive number that `separator` ends, and steps past both. */
static int take_number(const char **text, char separator) {
    char *end;
    long value = strtol(*text, &end, 10);
    if (*end != separator || value < 1 || value > 1 << 24) die(usage);
    *text = end + 1;
    return (int)value;
}

static options parse(int argc, char **argv) {
    static const struct option flags[] = {
        {"scheme", 1, NULL, 's'}, {"shape", 1, NULL, 'm'},     {"threads", 1, NULL, 't'},
        {"rounds", 1, NULL, 'r'}, {"config", 1, NULL, 'c'},    {"busy", 1, NULL, 'b'},
        {"ggml", 1, NULL, 'g'},   {"real-time", 0, NULL, 'p'}, {0}};
    options o = {
        .schemes = {"w4a8", "w4a4", "w4a8-g32", "w8a8", "w4a16-g128", "nf4-g64", "w4a16-g32+int8",
                    "nf4-g64+int8", "q4_k+int8", "q6_k+int8"},
        .types = {"Q4_0", "IQ4_NL", "Q4_K", "Q6_K", "Q8_0"},
        .shapes = {"1x4096x4096", "16x4096x4096", "256x4096x4096", "1x14336x4096", "16x14336x4096",
                   "256x14336x4096"},
        .threads = omp_get_max_threads(),
        .rounds = 5,
    };
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        const char *value = optarg;
        if (flag == 's' && o.scheme_count < MAX_CHOICES) o.schemes[o.scheme_count++] = value;
        else if (flag == 'm' && o.shape_count < MAX_CHOICES) o.shapes[o.shape_count++] = value;
        else if (flag == 'g' && o.type_count < MAX_CHOICES) o.types[o.type_count++] = value;
        else if (flag == 'p') o.real_time = true;
        else if (flag == 't') o.threads = take_number(&value, 0);
        else if (flag == 'r') o.rounds = take_number(&value, 0);
        else if (flag == 'c') o.config = value;
        else if (flag == 'b') o.busy = take_number(&value, 0);
        else die(usage);
    }
    if (optind < argc || o.busy > MAX_BUSY) die(usage);
    if (!o.scheme_count)
        while (o.schemes[o.scheme_count]) o.scheme_count++;
    if (!o.type_count)
        while (o.types[o.type_count]) o.type_count++;
    if (!o.shape_count)
        while (o.shapes[o.shape_count]) o.shape_count++;
    return o;
}

int main(int argc, char **argv) {
    options o = parse(argc, argv);
    start_busy_processes(o.busy);
    size_t rotation_bytes = (size_t)fmax(4.0 * (double)describe_nibblemm(), 256 << 20);
    describe_ggml();
    describe_openblas();
    printf("%d threads; each weight rotates through %zu MiB\n", o.threads, rotation_bytes >> 20);
    for (int i = 0; i < o.shape_count; i++) {
        const char *shape = o.shapes[i];
        workload w = {.threads = o.threads, .rotation_bytes = rotation_bytes, .config = o.config};
        w.m = take_number(&shape, 'x');
        w.n = take_number(&shape, 'x');
        w.k = take_number(&shape, 0);
        compare(&o, w);
    }
    return 0;
}
