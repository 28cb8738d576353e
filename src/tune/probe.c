#include "tune/probe.h"

#include <inttypes.h>

#include "base/random.h"
#include "core/check.h"
#include "core/gate.h"
#include "format/format.h"
#include "portable/codes.h"
#include "portable/sparse.h"

/* Several times the rounding of bf16, and far below what a lost block of K would cost. */
#define TOLERANCE (1.0F / 32)
#define CHECKED_OUTPUTS 16384
/* Under quantize_x a CPU rounds any finer table, and the expected product must not be rounded. */
#define TABLE_STEPS 32

static nmm_status new_rows(probe *made, nmm_dtype dtype, int64_t rows, int64_t cols, nmm_array *a) {
    int bits = dtype_bits((int)dtype);
    *a = (nmm_array){.dtype = dtype, .rows = rows, .cols = cols};
    a->row_stride = round_up(cols, 16 * 8 / bits);
    return scratch_host(&made->memory, (size_t)(rows * a->row_stride * bits / 8), &a->data);
}

static void fill_as(generator *g, const nmm_array *a, int dtype, float low, float high) {
    for (int64_t i = 0; i < a->rows * a->row_stride; i++)
        store_scale(a->data, dtype, i, random_between(g, low, high));
}

static void fill_floats(generator *g, const nmm_array *a, float low, float high) {
    fill_as(g, a, (int)a->dtype, low, high);
}

/* Each byte keeps the bits of `mask`. */
static void fill_bytes(generator *g, const nmm_array *a, uint8_t mask) {
    uint64_t *words = a->data;
    for (int64_t i = 0; i < a->rows * a->row_stride * dtype_bits((int)a->dtype) / 64; i++)
        words[i] = random_bits(g) & mask * 0x0101010101010101U;
}

/* Without the top bit of its exponent, an e4m3 code is under 2 and never NaN. */
#define SMALL_E4M3 0xBF

static nmm_status make_trailer(probe *made, generator *g, const nmm_plain *shapes) {
    nmm_plain *w = &made->weight;
    const nmm_array *table = &shapes->table;
    if (table->dtype) {
        TRY(new_rows(made, NMM_F32, table->rows, table->cols, &w->table));
        fill_floats(g, &w->table, -1, 1);
        for (float *v = w->table.data, *end = v + table->rows * w->table.row_stride; v < end; v++)
            *v = rintf(*v * TABLE_STEPS) / TABLE_STEPS;
    }
    if (!shapes->perm.dtype) return NMM_OK;
    TRY(new_rows(made, NMM_I32, 1, shapes->perm.cols, &w->perm));
    int32_t *perm = w->perm.data;
    for (int32_t i = 0; i < w->perm.cols; i++) {
        int64_t other = random_below(g, i + 1);
        perm[i] = perm[other];
        perm[other] = i;
    }
    return NMM_OK;
}

static void prune(generator *g, const nmm_plain *w, const layout *l) {
    view codes = view_of(&w->codes), zeros = view_of(&w->zeros);
    for (int64_t row = 0; row < l->n; row++)
        for (int64_t col = 0; col < l->k; col += QUAD) {
            uint32_t ranks[QUAD];
            EACH(i, QUAD) ranks[i] = (uint32_t)random_bits(g);
            int zero = l->has_zeros ? view_byte(&zeros, row, scale_col(l, col)) : implied_zero(l);
            for (int i = 0; i < QUAD && col + i < l->k; i++)
                if (!is_kept(places_of_largest(ranks), i))
                    *view_address(&codes, row, col + i) = (uint8_t)zero;
        }
}

static nmm_status make_weight(probe *made, generator *g, const nmm_format *format,
                              const layout *l) {
    nmm_plain shapes = plain_shapes(format, l), *w = &made->weight;
    uint8_t code_mask = l->values == VALUES_E4M3 ? SMALL_E4M3 : (uint8_t)((1 << l->bits) - 1);
    float largest = l->values == VALUES_UNIFORM ? (float)(1 << (l->bits - 1))
                    : l->is_e2m1                ? E2M1_MAX
                                                : 1;
    w->byte_codes = 1;
    TRY(new_rows(made, NMM_U8, l->n, l->k, &w->codes));
    fill_bytes(g, &w->codes, code_mask);
    TRY(new_rows(made, format->scale_dtype, shapes.scales.rows, l->groups, &w->scales));
    float most = l->super_scales ? INT8_MAX : 1 / largest;
    fill_as(g, &w->scales, l->scale_dtype, most / 2, most);
    if (l->super_scales) {
        TRY(new_rows(made, NMM_F16, l->n, shapes.super_scales.cols, &w->super_scales));
        fill_floats(g, &w->super_scales, 0.5F / (most * largest), 1 / (most * largest));
    }
    if (l->has_offsets) {
        TRY(new_rows(made, format->scale_dtype, l->n, l->groups, &w->zeros));
        fill_as(g, &w->zeros, l->scale_dtype, 0, l->super_scales ? most : 1);
    }
    if (has_two_scales(l)) {
        TRY(new_rows(made, NMM_F32, l->n, 1, &w->row_scales));
        fill_floats(g, &w->row_scales, 0.5F, 1);
    }
    if (l->has_zeros) {
        TRY(new_rows(made, NMM_U8, l->n, l->groups, &w->zeros));
        fill_bytes(g, &w->zeros, code_mask);
    }
    if (l->is_sparse) prune(g, w, l);
    return make_trailer(made, g, &shapes);
}

static nmm_status make_x(probe *made, generator *g, const problem *p) {
    TRY(new_rows(made, p->x_dtype, PROBE_X_ROWS, p->format.k, &made->x));
    bool floats = dtype_is_float((int)p->x_dtype);
    if (floats) fill_floats(g, &made->x, -1, 1);
    else fill_bytes(g, &made->x, p->x_dtype == NMM_E4M3 ? SMALL_E4M3 : 0xFF);
    made->x.row_stride = dense_view(NULL, (int)p->x_dtype, 1, p->format.k).row_stride;
    return NMM_OK;
}

/* Columns that follow the weight's rows repeat as those do. `listed` gets the first period. */
static nmm_status make_operand(probe *made, generator *g, const problem *p, int role,
                               nmm_operand *listed) {
    const operand_rule *rule = &operand_rules[role];
    bool are_scales = rule->cols == AXIS_X_SCALES;
    int64_t cols = axis_size(rule->cols, p, 0), period = are_scales ? cols : PROBE_W_ROWS;
    nmm_array *a = &listed->array, *whole = &made->by_role[role];
    listed->role = (nmm_role)role;
    nmm_dtype dtype = are_scales ? NMM_F32 : p->y_dtype;
    TRY(new_rows(made, dtype, axis_size(rule->rows, p, PROBE_X_ROWS), period, a));
    fill_floats(g, a, are_scales ? 0x1p-8F : -1, are_scales ? 0x1p-7F : 1);
    TRY(new_rows(made, dtype, a->rows, cols, whole));
    whole->row_stride = cols;
    for (int64_t i = 0; i < a->rows * cols; i++)
        store_float(whole->data, (int)dtype, i,
                    load_float(a->data, (int)dtype, i / cols * a->row_stride + i % cols % period));
    return NMM_OK;
}

typedef struct host_sums {
    float product[PROBE_X_ROWS][PROBE_W_ROWS];
    float tolerance, typical; /* a sum may stray by tolerance * (typical + its magnitude) */
} host_sums;

static nmm_status multiply(probe *made, nmm_context *host, nmm_weight weight, nmm_call call,
                           uint32_t flags, host_sums *sums) {
    TRY(scratch_host(&made->memory, weight.bytes, &weight.data));
    TRY(nmm_pack(host, &made->weight, &weight, NULL));
    call.weight = &weight;
    call.x = made->x;
    call.y = (nmm_array){sums->product, NMM_F32, .rows = PROBE_X_ROWS, .cols = PROBE_W_ROWS};
    return nmm_linear(host, &call, &(nmm_plan_options){.flags = flags, .effort = NMM_ESTIMATE});
}

static probe_output expected_output(const probe *made, const problem *p, const host_sums *sums,
                                    int row, int col) {
    const float *of_row = sums->product[row];
    float sum = of_row[col], up = of_row[(col + p->y_cols) % PROBE_W_ROWS];
    float apart = sums->tolerance * (sums->typical + fabsf(sum));
    float up_apart = sums->tolerance * (sums->typical + fabsf(up));
    int flags = (int)(p->operation.flags & GATE_FLAGS);
    gate_terms terms = gate_terms_of(&(operands){0});
    probe_output y = {gate_value(flags, terms, sum, up), apart};
    for (int corner = 0; flags && corner < 4; corner++) {
        float other = gate_value(flags, terms, corner & 1 ? sum + apart : sum - apart,
                                 corner & 2 ? up + up_apart : up - up_apart);
        y.slack = fmaxf(y.slack, fabsf(other - y.value));
    }
    view residual = view_of(&made->by_role[NMM_RESIDUAL]);
    if (residual.data && col < residual.cols) y.value += view_float(&residual, row, col);
    return y;
}

/* NormalFloat's kernels read its table from the weight, so they run a `lut` scheme's as well. */
static nmm_format with_own_table(nmm_format format) {
    if (format.family >= NMM_NF2 && format.family <= NMM_NF4) format.family += NMM_LUT2 - NMM_NF2;
    return format;
}

static nmm_status probe_make(probe *made, const problem *p) {
    probe_free(made);
    generator g = {0};
    nmm_format format = with_own_table(p->format);
    format.n = PROBE_W_ROWS;
    format.experts = 0; /* a stack repeats this one */
    layout l;
    TRY(format_layout(&format, &l));
    TRY(make_weight(made, &g, &format, &l));
    TRY(make_x(made, &g, p));
    nmm_operand listed[ROLES];
    nmm_call call = {.operands = listed};
    EACH_ROLE(role) {
        if (!needs_operand(p, role) || role == NMM_ENDS) continue;
        TRY(make_operand(made, &g, p, role, &listed[call.operand_count]));
        call.operand_count += role != NMM_RESIDUAL; /* which comes after any gate */
    }

    nmm_context *host;
    nmm_context_options options = {
        .device = "cpu", .arch = "generic", .cache_dir = "", .trees = "", .threads = 1};
    TRY(nmm_context_create(&options, &host));
    host_sums sums = {0};
    nmm_status status = multiply(made, host, (nmm_weight){format, .bytes = (size_t)l.bytes}, call,
                                 p->operation.flags & QUANTIZE_X_FLAGS, &sums);
    nmm_context_destroy(host);
    float squares = 0;
    for (int i = 0; i < PROBE_X_ROWS; i++)
        for (int j = 0; j < PROBE_W_ROWS; j++) squares += sums.product[i][j] * sums.product[i][j];
    sums.typical = sqrtf(squares / (PROBE_X_ROWS * PROBE_W_ROWS));
    /* A GPU rounds the weights to e4m3 as well, which alone takes TOLERANCE on average. */
    sums.tolerance = TOLERANCE * (operation_has(p->operation, NMM_QUANTIZE_X_FP8)      ? 5.0F
                                  : operation_has(p->operation, NMM_FAST_ACCUMULATION) ? 2.0F
                                                                                       : 1.0F);
    for (int i = 0; i < PROBE_X_ROWS; i++)
        for (int j = 0; j < PROBE_W_ROWS; j++)
            made->outputs[i][j] = expected_output(made, p, &sums, i, j);
    return status;
}

static bool agrees(const referee *self, const view *got) {
    const probe *made = self->knowledge;
    for (int i = 0; i < self->row_count; i++) {
        const probe_output *outputs = made->outputs[self->rows[i] % PROBE_X_ROWS];
        for (int64_t col = 0; col < got->cols; col++) {
            float value = view_float(got, i, col);
            float right = outputs[col % PROBE_W_ROWS].value,
                  slack = outputs[col % PROBE_W_ROWS].slack;
            bool may_overflow = fabsf(right) + slack > largest_in_dtype(got->dtype);
            if (fabsf(value - right) <= slack || (may_overflow && isinf(value))) continue;
            set_error("y[%" PRId64 ", %" PRId64 "] is %g; it must be %g", self->rows[i], col, value,
                      right);
            return false;
        }
    }
    return true;
}

/* X is dense, as most callers' is. Where that leaves its rows unaligned, the copy that aligns them
 * is timed too, since it costs some configs more than others. */
problem probed_problem(const problem *p) {
    problem probed = *p;
    probed.aligned_x = dense_rows_are_aligned(p->x_dtype, p->format.k);
    probed.format.has_x_scale = probed.format.has_smoothing = 0;
    (void)format_layout(&probed.format, &probed.layout);
    probed.layout.x_codes = p->layout.x_codes;
    probed.layout.by_quantize_x = p->layout.by_quantize_x;
    return probed;
}

nmm_status probe_load(probe *made, timing_fixture *t, const problem *p) {
    if (!problems_equal(&made->problem, p)) {
        TRY(probe_make(made, p));
        nmm_format format = with_own_table(p->format);
        TRY(load_packed_weight(&t->buffers, &format, &made->weight));
        made->problem = *p;
    }
    /* Evenly spaced rows, from the last. */
    int64_t count =
        smaller(p->m, smaller(larger(CHECKED_OUTPUTS / p->y_cols, 2), MOST_CHECKED_ROWS));
    referee self = {.row_count = (int)count, .agrees = agrees, .knowledge = made};
    int64_t gap = (p->m - 1) / larger(count - 1, 1);
    for (int i = 0; i < count; i++) self.rows[i] = p->m - 1 - i * gap;
    return load_operands(t, p, &made->x, made->by_role, self);
}

void probe_free(probe *made) {
    (void)scratch_finish(&made->memory, NMM_OK);
    *made = (probe){0};
}
