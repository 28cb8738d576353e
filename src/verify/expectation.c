#include "verify/expectation.h"

#include <math.h>

#include "base/random.h"
#include "support/temporary.h"
#include "verify/factors.h"

static int64_t *sample_indices(int64_t size, int64_t count) {
    generator g = {(uint64_t)size};
    int64_t *indices = temporary((size_t)count, sizeof *indices);
    for (int64_t i = 1; i < count; i++) {
        int64_t start = i * size / count;
        indices[i] = start + random_below(&g, (i + 1) * size / count - start);
    }
    indices[count - 1] = size - 1;
    return indices;
}

static double product_roundoff(const ref_product *p) {
    if (!p->on_gpu || p->weight->x_codes != NMM_E4M3) return unit_roundoff(multiplied_type(p));
    /* The tensor core keeps 13 bits of its sum, which normally leaves it every 128 of K. */
    return 0x1p-13 * (p->fast_accumulation ? ceil((double)p->x.cols / 128) : 1);
}

typedef struct term_sums {
    double sum, magnitude, squares;
} term_sums;

/* Of x * w. Most of a check's time goes here, so it keeps independent sums, in vectors. */
static inline term_sums sum_terms(const double *x, const double *w, int64_t k) {
    typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
    typedef int64_t pair_bits __attribute__((vector_size(16)));
    enum { PAIRS = 4 };
    pair sums[PAIRS] = {0}, magnitudes[PAIRS] = {0}, squares[PAIRS] = {0};
    int64_t col = 0;
    while (col + 2L * PAIRS <= k) {
        for (int i = 0; i < PAIRS; i++, col += 2) {
            pair term = *(const pair *)(x + col) * *(const pair *)(w + col);
            sums[i] += term, squares[i] += term * term;
            magnitudes[i] += (pair)((pair_bits)term & INT64_MAX);
        }
    }
    term_sums all = {0};
    for (; col < k; col++) {
        double term = x[col] * w[col];
        all.sum += term, all.magnitude += fabs(term), all.squares += term * term;
    }
    for (int i = 0; i < PAIRS; i++) {
        all.sum += sums[i][0] + sums[i][1];
        all.magnitude += magnitudes[i][0] + magnitudes[i][1];
        all.squares += squares[i][0] + squares[i][1];
    }
    return all;
}

/* What the weights' slack can add to a sum. Adds the square of its likely size to `squares`. Errors
 * of mean a and variance v give v * sum(term^2) + a^2 * sum(term)^2, and v + a^2 is at most 1. */
static double slack_in_sum(factor x, factor w, int64_t k, double *squares) {
    if (!w.slack) return 0;
    term_sums terms = sum_terms(x.values, w.slack, k);
    if (isnan(terms.magnitude)) return 0;
    *squares += fmax(terms.squares, w.is_biased ? terms.sum * terms.sum : 0);
    return terms.magnitude;
}

/* Adding -0 changes no value, not even a zero's sign. */
static float addend(const ref_product *p, nmm_role role, int64_t row, int64_t col) {
    const nmm_array *a = &p->by_role[role];
    return a->data ? get_element(a, row % a->rows, col) : -0.0F;
}

/* Of the last addition in fp32, and of rounding to the output's type. */
static double output_rounding(nmm_dtype dtype, double magnitude) {
    return (unit_roundoff(dtype) + 0x1p-24) * magnitude + (dtype == NMM_F16 ? 0x1p-25 : 0x1p-133);
}

/* X * W^T + bias at one place, and the most that a device's fp32 value may differ by. */
typedef struct estimate {
    double value, bound;
} estimate;

static estimate linear_estimate(const ref_product *p, double sum, double magnitude, factor x,
                                factor w, float bias) {
    if (ref_is_integer(p->weight)) return (estimate){(float)sum * x.scale * w.scale + bias, 0};
    if (p->exact || isnan(sum)) return (estimate){(float)(sum + bias), 0};
    double bound = (3 * product_roundoff(p) + (double)p->x.cols * 0x1p-23) * magnitude;
    return (estimate){sum + bias, bound};
}

static double activation(uint32_t flags, double x) {
    double positive = x < 0 ? 0 : x;
    switch (flags & ACTIVATION_FLAGS) {
    case NMM_RELU: return positive;
    case NMM_RELU2: return positive * positive;
    case NMM_SILU: return x * (1 + tanh(x / 2)) / 2;
    case NMM_GELU: return x * (1 + erf(x / sqrt(2))) / 2;
    case NMM_GELU_TANH: return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    default: return x;
    }
}

static estimate gated_estimate(uint32_t flags, estimate gate, estimate up) {
    double size = fabs(gate.value) + gate.bound, slope = flags & NMM_RELU2 ? 2 * size : 1.13;
    /* Its own error, against the largest that it could be: a GPU's exponential is a fast one. */
    estimate a = {activation(flags, gate.value), slope * (gate.bound + 0x1p-21 * size)};
    if (!(flags & NMM_GATED)) return a;
    double up_bound = up.bound + 0x1p-22 * fabs(up.value);
    return (estimate){a.value * up.value,
                      a.bound * (fabs(up.value) + up_bound) + fabs(a.value) * up_bound};
}

expectation expect_product(const ref_product *p, int64_t most_rows, int64_t most_cols) {
    const ref_weight *w = p->weight;
    int64_t k = w->format.k;
    expectation e = {.row_count = p->m < most_rows ? p->m : most_rows,
                     .col_count = p->n < most_cols ? p->n : most_cols,
                     .overflow = p->y_dtype == NMM_F16 ? 65520 : 0,
                     .same_bits = ref_is_integer(w) && !p->gate_flags};
    size_t outputs = (size_t)(e.row_count * e.col_count);
    e.rows = sample_indices(p->m, e.row_count);
    e.cols = sample_indices(p->n, e.col_count);
    e.value = temporary(outputs, sizeof *e.value);
    e.tolerance = temporary(outputs, sizeof *e.tolerance);
    e.observed = temporary(outputs, sizeof *e.observed);

    void *mark = temporary_mark();
    float *values = temporary((size_t)k, sizeof *values);
    factor *xs = temporary((size_t)e.row_count, sizeof *xs);
    int halves = p->gate_flags & NMM_GATED ? 2 : 1;
    factor ws[2] = {{0}};
    bool has_slack = !p->exact && (w->by_quantize_x || w->has_offsets);
    for (int h = 0; h < halves; h++) {
        ws[h].values = temporary((size_t)k, sizeof(double));
        if (has_slack) ws[h].slack = temporary((size_t)k, sizeof(double));
    }
    for (int64_t i = 0; i < e.row_count; i++) xs[i] = x_factor(p, e.rows[i] % p->x.rows, values);
    double sum_squares = 0, rounding_squares = 0, slack_squares = 0;
    for (int64_t j = 0; j < e.col_count; j++) {
        for (int h = 0; h < halves; h++)
            read_w_factor(p, (e.cols[j] + h * p->n) % w->format.n, values, &ws[h]);
        for (int64_t i = 0; i < e.row_count; i++) {
            estimate parts[2] = {{0}};
            for (int h = 0; h < halves; h++) {
                term_sums terms = sum_terms(xs[i].values, ws[h].values, k);
                parts[h] = linear_estimate(p, terms.sum, terms.magnitude, xs[i], ws[h],
                                           addend(p, NMM_BIAS, 0, e.cols[j] + h * p->n));
                parts[h].bound += slack_in_sum(xs[i], ws[h], k, &slack_squares);
                if (parts[h].bound > 0) sum_squares += terms.sum * terms.sum;
            }
            estimate y =
                p->gate_flags ? gated_estimate(p->gate_flags, parts[0], parts[1]) : parts[0];
            float residual = addend(p, NMM_RESIDUAL, e.rows[i], e.cols[j]);
            int64_t at = i * e.col_count + j;
            if (isnan(y.value) || (!p->gate_flags && (e.same_bits || p->exact))) {
                e.value[at] = nearest_in(p->y_dtype, (float)y.value + residual);
                continue;
            }
            double largest = fabs(y.value + residual) + y.bound;
            double rounding = output_rounding(p->y_dtype, largest);
            if (residual != 0) rounding += 0x1p-24 * (fabs(y.value) + y.bound);
            e.value[at] = y.value + residual;
            e.tolerance[at] = y.bound + rounding;
            rounding_squares += rounding * rounding;
        }
    }
    temporary_release(mark);

    /* Rounding errors mostly cancel, but only over many terms and outputs. The fp8 tensor core
     * truncates each term against the largest, which costs twice what rounding does. */
    double relative =
        (w->x_codes == NMM_E4M3 ? 4 : 2) * product_roundoff(p) + sqrt((double)k) * 0x1p-24;
    e.norm_tolerance = relative * sqrt(sum_squares) + sqrt(rounding_squares) + sqrt(slack_squares);
    if (k < 32 || outputs < 128 || p->gate_flags) e.norm_tolerance = INFINITY;
    return e;
}
