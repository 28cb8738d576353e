/* Fitting a table by Lloyd's method, on the host, to evenly spaced rows of the weights. */
#include "core/check.h"
#include "core/interrupt.h"
#include "format/format.h"
#include "portable/choose_scales.h"
#include "portable/pack_items.h"
#include "weights/values.h"

#define SAMPLE_FLOATS (1 << 17)
#define ROUNDS 48
#define ROUNDS_PER_SCALING 8

/* Starts from NormalFloat; for pairs, from its grid. */
static void start_table(const layout *l, float *table) {
    const float *normal = family_of(l->bits == 2   ? NMM_NF2
                                    : l->bits == 3 ? NMM_NF3
                                                   : NMM_NF4)
                              ->table;
    for (int i = 0; i < l->table_floats; i++) {
        int code = l->values == VALUES_TABLE ? i
                   : i % 2                   ? i / 2 % (1 << l->bits)
                                             : i / 2 >> l->bits;
        table[i] = normal[code];
    }
}

/* For each float of the table: sums that give the value of least error for the weights it has. */
typedef struct tally {
    double pull[MAX_TABLE_FLOATS], mass[MAX_TABLE_FLOATS];
    double error;
} tally;

static void tally_octet(const weight_job *job, int64_t row, int64_t col, tally *t) {
    const layout *l = &job->layout;
    group_scale g = plain_scale(job, row, col);
    float weights[8];
    int codes[8];
    load_octet(&job->dense, row, col, weights);
    encode_octet(job, g, col, weights, codes);
    for (int i = 0; i < 8 && col + i < l->k; i++) {
        int index = table_index(l, codes, i);
        double importance = job->importance ? job->importance[col + i] : 1;
        double error = (double)job->table[index] * g.scale - weights[i];
        t->pull[index] += importance * g.scale * weights[i];
        t->mass[index] += importance * g.scale * g.scale;
        t->error += importance * error * error;
    }
}

/* The quantizer maps a group's largest weight to the table's largest magnitude, so that stays 1. */
static void move_entries(const tally *t, int floats, float *table) {
    int outermost = 0;
    for (int i = 0; i < floats; i++) {
        if (t->mass[i] > 0) table[i] = lesser(greater((float)(t->pull[i] / t->mass[i]), -1), 1);
        if (fabsf(table[i]) > fabsf(table[outermost])) outermost = i;
    }
    table[outermost] = copysignf(1, table[outermost]);
}

static nmm_status fit(const nmm_context *context, const weight_job *given, float *best) {
    weight_job own = *given, *job = &own;
    const layout *l = &job->layout;
    float table[MAX_TABLE_FLOATS] = {0};
    start_table(l, table);
    job->table = table;
    job->table_magnitude = 1;
    double least = 0;
    for (int round = 0; round < ROUNDS; round++) {
        if (round == 0 || (job->search && round % ROUNDS_PER_SCALING == 0))
            for (int64_t item = 0; item < weight_job_items(job); item++) {
                TRY(check_interrupt(context));
                choose_scale(job, item, 0);
            }
        TRY(check_interrupt(context));
        tally t = {0};
        for (int64_t row = 0; row < l->n; row++)
            for (int64_t col = 0; col < l->k; col += 8) tally_octet(job, row, col, &t);
        if (round == 0 || t.error < least) {
            least = t.error;
            memcpy(best, table, sizeof table);
        }
        move_entries(&t, l->table_floats, table);
    }
    return NMM_OK;
}

/* Makes a job over host copies of some rows, in the basis of the codes. */
static nmm_status sample_job(scratch *s, const nmm_format *format, const quantizer *q,
                             weight_job *job) {
    nmm_format sampled = {.n = smaller(format->n, ceil_div(SAMPLE_FLOATS, format->k)),
                          .k = smaller(format->k, SAMPLE_FLOATS),
                          .family = format->family,
                          .group = format->group,
                          .scale_dtype = NMM_F32};
    layout l;
    TRY(format_layout(&sampled, &l));
    rows_job rows = q->to_basis;
    rows.from = q->dense;
    rows.from.rows = l.n;
    rows.from.row_stride *= format->n / l.n;
    TRY(scratch_view(s, NMM_F32, l.n, format->k, &rows.to));
    TRY(s->context->backend->run_rows_job(s->context, &rows, s->stream));
    void *weights, *scales;
    TRY(scratch_host(s, (size_t)(l.n * l.k) * sizeof(float), &weights));
    TRY(scratch_host(s, (size_t)(l.n * l.groups) * sizeof(float), &scales));
    rows.to.cols = l.k;
    *job = whole_weight_job(TASK_CHOOSE_SCALES, &l, NULL);
    job->dense = dense_view(weights, NMM_F32, l.n, l.k);
    job->scales = dense_view(scales, NMM_F32, l.n, l.groups);
    job->importance = q->importance;
    job->search = q->search;
    return fetch_view(s->context, weights, &rows.to, s->stream);
}

static nmm_status fit_table(scratch *s, const nmm_format *format, const nmm_array *dense,
                            const nmm_quantize_options *options, const nmm_array *table) {
    layout l;
    TRY(lone_layout("format", format, &l));
    nmm_array shape = plain_shapes(format, &l).table;
    if (!shape.dtype)
        return REFUSE("format: %s takes no table from its caller; the lut schemes do",
                      family_of(format->family)->name);
    if (!table->data) return REFUSE("table is missing: its data is NULL");
    view to;
    quantizer q;
    weight_job job = {0};
    TRY(check_member(s->context, "table", table, &shape, true, &to));
    TRY(read_quantizer(s, format, &l, dense, options, false, &q));
    TRY(check_finite(s, "dense", &q.dense));
    TRY(check_apart("table", &to, "dense", &q.dense));
    TRY(sample_job(s, format, &q, &job));
    float fitted[MAX_TABLE_FLOATS];
    TRY(fit(s->context, &job, fitted));
    view from = dense_view(fitted, NMM_F32, to.rows, to.cols);
    TRY(copy_view(s->context, &to, &from, s->stream));
    return nmm_synchronize(s->context, s->stream);
}

nmm_status nmm_fit_table(nmm_context *context, const nmm_format *format, const nmm_array *dense,
                         const nmm_quantize_options *options, const nmm_array *table,
                         void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(format);
    CHECK_GIVEN(table);
    scratch s = {.context = context, .stream = stream};
    return scratch_finish(&s, fit_table(&s, format, dense, options, table));
}
