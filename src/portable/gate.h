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

PORTABLE float times_sigmoid(float x, float of) {
#ifdef __CUDACC_RTC__
    return __fdividef(x, 1 + __expf(-of)); /* an exact quotient would hold up the next tile */
#else
    return x / (1 + expf(-of));
#endif
}

/* Every step passes a NaN on. */
PORTABLE float gate_value(int flags, gate_terms terms, float gate, float up) {
    float x = gate > terms.limit ? terms.limit : gate;
    if (flags & (GATE_RELU | GATE_RELU2)) x = x < 0 ? 0 : x;
    if (flags & GATE_RELU2) x *= x;
    if (flags & GATE_SILU) x = times_sigmoid(x, terms.alpha * x);
    if (flags & GATE_GELU) x *= 0.5F * erfcf(-0.70710678F * x);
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
