/* The activation function and the gate that may follow a product, on its sums in fp32. */
#ifndef NMM_PORTABLE_GATE_H
#define NMM_PORTABLE_GATE_H

#include "portable/view.h"

/* The header's flags. */
#define GATE_RELU 32
#define GATE_RELU2 64
#define GATE_SILU 128
#define GATE_GELU 256
#define GATE_GELU_TANH 512
#define GATE_HAS_UP 1024

/* As in nmm_moe_call, but with no zero that stands for something else. */
typedef struct gate_terms {
    float limit, alpha, beta;
} gate_terms;

/* Exact ones would keep a GPU from its next tile. */
#ifdef __CUDACC_RTC__
PORTABLE float fast_exp(float x) { return __expf(x); }
PORTABLE float fast_ratio(float a, float b) { return __fdividef(a, b); }
#else
PORTABLE float fast_exp(float x) { return expf(x); }
PORTABLE float fast_ratio(float a, float b) { return a / b; }
#endif

PORTABLE float times_sigmoid(float x, float of) { return fast_ratio(x, 1 + fast_exp(-of)); }

/* Within 2e-7, by formula 26.2.17 of Abramowitz and Stegun. */
PORTABLE float normal_distribution(float x) {
    float t = fast_ratio(1, 1 + 0.2316419F * fabsf(x));
    float series = 0.31938153F + t * (-0.356563782F +
                                      t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
    float tail = 0.39894228F * t * series * fast_exp(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
}

/* Every step passes a NaN on. */
PORTABLE float gate_value(int flags, gate_terms terms, float gate, float up) {
    float x = gate > terms.limit ? terms.limit : gate;
    if (flags & (GATE_RELU | GATE_RELU2)) x = x < 0 ? 0 : x;
    if (flags & GATE_RELU2) x *= x;
    if (flags & GATE_SILU) x = times_sigmoid(x, terms.alpha * x);
    if (flags & GATE_GELU) x *= normal_distribution(x);
    if (flags & GATE_GELU_TANH) x = times_sigmoid(x, 1.5957691F * (x + 0.044715F * x * x * x));
    if (!(flags & GATE_HAS_UP)) return x;
    up = up > terms.limit ? terms.limit : up;
    return x * ((up < -terms.limit ? -terms.limit : up) + terms.beta);
}

/* A pass of its own, for a product that left its sums in the workspace. */
typedef struct gate_job {
    view sums, residual, y;
    int flags;
    gate_terms terms;
} gate_job;

PORTABLE void gate_octet(const gate_job *job, int64_t row, int64_t col) {
    float values[8], others[8] = {0};
    load_octet(&job->sums, row, col, values);
    if (job->flags & GATE_HAS_UP) load_octet(&job->sums, row, job->y.cols + col, others);
    EACH(i, 8) values[i] = gate_value(job->flags, job->terms, values[i], others[i]);
    if (job->residual.data) {
        load_octet(&job->residual, row, col, others);
        EACH(i, 8) values[i] += others[i];
    }
    store_octet(&job->y, row, col, values);
}

#endif
