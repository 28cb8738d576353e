#include <cblas.h>
#include <stdio.h>
#include <stdlib.h>

#include "contender.h"

typedef struct state {
    workload workload;
    float *weights, *y;
} state;

static void run(const contender *c, int copy) {
    const state *s = c->state;
    int m = (int)s->workload.m, n = (int)s->workload.n, k = (int)s->workload.k;
    const float *x = s->workload.x, *w = s->weights + (size_t)copy * n * k;
    if (m == 1) cblas_sgemv(CblasRowMajor, CblasNoTrans, n, k, 1, w, k, x, 1, 0, s->y, 1);
    else cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, w, k, 0, s->y, n);
}

static void destroy(contender *c) {
    state *s = c->state;
    free(s->weights);
    free(s->y);
    free(s);
}

contender with_openblas(const workload *w) {
    openblas_set_num_threads(w->threads);
    state *s = allocate(sizeof *s);
    s->workload = *w;
    s->y = allocate(w->m * w->n * sizeof(float));
    size_t bytes = w->n * w->k * sizeof(float);
    contender c = {"OpenBLAS", "fp32", bytes, copies_for(w, bytes), s->y, s, run, destroy};
    s->weights = replicate(&c, w->w);
    return c;
}

void describe_openblas(void) { printf("%s\n", openblas_get_config()); }
