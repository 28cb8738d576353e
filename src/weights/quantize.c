/* Between dense weights and packed ones. */
#include "weights/quantize.h"

#include <inttypes.h>

#include "core/activations.h"
#include "core/check.h"
#include "core/context.h"
#include "format/format.h"
#include "weights/values.h"

#define SLAB_FLOATS (1 << 23)          /* of gathered or rotated rows held at a time */
#define LEAST_TABLE_MAGNITUDE 0x1p-60F /* squared distances between entries must not underflow */

/* A rotation spreads each column's error evenly over its block. */
static void average_blocks(float *importance, int64_t k, int block) {
    for (int64_t first = 0; first < k; first += block) {
        double sum = 0;
        for (int j = 0; j < block; j++) sum += importance[first + j];
        for (int j = 0; j < block; j++) importance[first + j] = (float)(sum / block);
    }
}

static nmm_status read_importance(scratch *s, const nmm_format *format, const nmm_array *given,
                                  quantizer *q) {
    if (!q->search && !format->is_sparse)
        return REFUSE("importance: it weighs the search, which is not asked for");
    int64_t k = format->k;
    view v;
    void *memory;
    array_rule rule = {"importance", DTYPE_SET(NMM_F32), 1, k, .vector = true};
    TRY(check_array(s->context, given, rule, &v));
    TRY(scratch_host(s, 2 * (size_t)k * sizeof(float), &memory));
    float *in_basis = memory, *original = in_basis + k, largest = 0;
    TRY(fetch_view(s->context, original, &v, s->stream));
    for (int64_t j = 0; j < k; j++) {
        if (!is_finite(original[j]) || original[j] < 0)
            return REFUSE("importance: element %" PRId64 " is %g; it must be finite and not "
                          "negative",
                          j, (double)original[j]);
        largest = greater(original[j], largest);
    }
    if (largest == 0) return REFUSE("importance: it is all zeros; some column must matter");
    for (int64_t j = 0; j < k; j++)
        in_basis[j] = original[q->trailer.perm ? q->trailer.perm[j] : j] / largest;
    for (int64_t j = 0; j < k && q->trailer.smoothing; j++)
        in_basis[j] *= q->trailer.smoothing[j] * q->trailer.smoothing[j];
    if (format->hadamard) average_blocks(in_basis, k, format->hadamard);
    q->importance = in_basis;
    return NMM_OK;
}

/* W is divided by what X is multiplied by. The reciprocals are padded to whole octets. */
static nmm_status upload_reciprocals(scratch *s, int64_t k, quantizer *q) {
    size_t bytes = (size_t)round_up(k, 8) * sizeof(float);
    void *memory;
    TRY(scratch_host(s, bytes, &memory));
    float *reciprocals = memory;
    for (int64_t j = 0; j < k; j++) reciprocals[j] = 1 / q->trailer.smoothing[j];
    const void *uploaded;
    TRY(scratch_upload(s, reciprocals, bytes, &uploaded));
    q->to_basis.first_factors = uploaded;
    return NMM_OK;
}

nmm_status read_quantizer(scratch *s, const nmm_format *format, const layout *l,
                          const nmm_array *dense, const nmm_quantize_options *options,
                          bool has_table, quantizer *q) {
    static const nmm_quantize_options defaults;
    if (!options) options = &defaults;
    CHECK_RESERVED("options", options);
    TRY(check_quantizer(format, l));
    *q = (quantizer){.search = options->search != 0, .to_basis.hadamard = format->hadamard};
    array_rule rule = {"dense", FLOAT_DTYPES, .rows = l->n, .cols = l->k};
    TRY(check_array(s->context, dense, rule, &q->dense));
    if (has_table && plain_shapes(format, l).table.dtype && !options->table.data)
        return REFUSE("table is missing: a lut scheme needs one, such as fit_table makes");
    nmm_plain given = {
        .perm = options->perm, .x_scale = options->x_scale, .smoothing = options->smoothing};
    layout read = *l;
    if (has_table) given.table = options->table;
    else read.table_floats = 0;
    TRY(read_trailer(s, format, &read, &given, &q->trailer));
    if (read.table_floats && q->trailer.table_magnitude == 0)
        return REFUSE("table: it is all zeros, so no scale can be found for it");
    if (read.table_floats && q->trailer.table_magnitude < LEAST_TABLE_MAGNITUDE)
        return REFUSE("table: its largest magnitude is %g; to quantize, it must be at least %.2g",
                      (double)q->trailer.table_magnitude, (double)LEAST_TABLE_MAGNITUDE);
    if (options->importance.data) TRY(read_importance(s, format, &options->importance, q));
    if (format->has_smoothing) return upload_reciprocals(s, l->k, q);
    if (!q->trailer.size) return NMM_OK;
    const void *uploaded;
    TRY(scratch_upload(s, q->trailer.bytes, q->trailer.size, &uploaded));
    q->device_table = uploaded;
    if (format->has_perm)
        q->to_basis.gather = (const int32_t *)uploaded + (l->by_column_at - l->table_at) / 4;
    return NMM_OK;
}

/* Gives a change of basis the fp32 rows that it works through, if it changes anything. */
static nmm_status borrow_slab(scratch *s, const layout *l, const rows_job *basis, view *slab) {
    *slab = (view){0};
    bool smooths = basis->first_factors || basis->last_factors;
    if (!basis->gather && !basis->scatter && !basis->hadamard && !smooths) return NMM_OK;
    int64_t rows = smaller(l->n, round_up(ceil_div(SLAB_FLOATS, l->k), SCALE_BLOCK));
    return scratch_view(s, NMM_F32, rows, l->k, slab);
}

/* Runs a job that reads or writes `job.dense`, a slab at a time where the basis changes. */
static nmm_status run_in_basis(scratch *s, weight_job job, rows_job basis, view slab) {
    if (!slab.data) return run_job(s, &job);
    bool writes = job.task == TASK_DEQUANTIZE;
    view whole = job.dense;
    for (; job.first_row < whole.rows; job.first_row += job.rows) {
        view part = whole;
        part.data = view_address(&whole, job.first_row, 0);
        job.rows = part.rows = slab.rows = smaller(slab.rows, whole.rows - job.first_row);
        job.dense = slab;
        basis.from = writes ? slab : part;
        basis.to = writes ? part : slab;
        if (writes) TRY(run_job(s, &job));
        TRY(s->context->backend->run_rows_job(s->context, &basis, s->stream));
        if (!writes) TRY(run_job(s, &job));
    }
    return NMM_OK;
}

/* The largest ratio that is no nearer to `above` than to `below`, as fp32 measures distances. */
static float border_between(float below, float above) {
    for (float low = below, high = above;;) {
        float middle = (float)(((double)low + high) / 2);
        if (middle == low || middle == high) return low;
        if (middle - below <= above - middle) low = middle;
        else high = middle;
    }
}

/* False unless the entries ascend by more than the rounding of a distance. */
static bool find_borders(const layout *l, const trailer *t, float *borders) {
    if (l->values != VALUES_TABLE) return false;
    for (int i = 1; i < l->table_floats; i++) {
        if (!(t->table[i] - t->table[i - 1] > t->table_magnitude / 4096)) return false;
        borders[i - 1] = border_between(t->table[i - 1], t->table[i]);
    }
    return true;
}

/* Brings each row's largest weight to the product of the largest code and the largest scale. */
static nmm_status choose_row_scales(scratch *s, weight_job job, const quantizer *q, view slab) {
    layout *l = &job.layout;
    l->group = job.search = 0;
    l->groups = 1;
    l->scale_dtype = DTYPE_F32;
    job.table_magnitude *= E4M3_MAX;
    job.scales = job.row_scales;
    TRY(run_in_basis(s, job, q->to_basis, slab));
    return check_chosen_scales(s, l, q, &job.scales);
}

static nmm_status quantize(scratch *s, const nmm_array *dense, const nmm_quantize_options *options,
                           const nmm_weight *weight) {
    layout l;
    quantizer q;
    TRY(check_weight(s->context, "weight", weight, &l));
    TRY(read_quantizer(s, &weight->format, &l, dense, options, true, &q));
    view slab, packed = packed_view(weight->data, &l);
    TRY(check_apart("weight", &packed, "dense", &q.dense));
    weight_job job = whole_weight_job(TASK_CHOOSE_SCALES, &l, weight->data);
    job.dense = q.dense;
    job.table = q.device_table;
    job.table_magnitude = q.trailer.table_magnitude;
    job.table_ascends = find_borders(&l, &q.trailer, job.borders.at);
    job.search = q.search;
    /* Rotated or smoothed weights may well lie beyond the range of the dense ones. */
    job.restored_dtype =
        weight->format.hadamard || weight->format.has_smoothing ? DTYPE_F32 : q.dense.dtype;
    const void *importance = NULL;
    if (q.importance)
        TRY(scratch_upload(s, q.importance, (size_t)l.k * sizeof(float), &importance));
    job.importance = importance;
    TRY(borrow_scales(s, &job));
    TRY(borrow_slab(s, &l, &q.to_basis, &slab));

    if (has_two_scales(&l)) TRY(choose_row_scales(s, job, &q, slab));
    TRY(run_in_basis(s, job, q.to_basis, slab));
    TRY(check_chosen_scales(s, &l, &q, &job.scales));
    job.task = TASK_PACK;
    TRY(run_in_basis(s, job, q.to_basis, slab));
    return nmm_copy(s->context, job.packed + l.table_at, q.trailer.bytes, q.trailer.size,
                    s->stream);
}

nmm_status nmm_quantize(nmm_context *context, const nmm_array *dense,
                        const nmm_quantize_options *options, const nmm_weight *weight,
                        void *stream) {
    CHECK_GIVEN(context);
    scratch s = {.context = context, .stream = stream};
    return scratch_finish(&s, quantize(&s, dense, options, weight));
}

static nmm_status dequantize(scratch *s, const nmm_weight *weight, const nmm_array *dense) {
    layout l;
    TRY(check_weight(s->context, "weight", weight, &l));
    weight_job job = whole_weight_job(TASK_DEQUANTIZE, &l, weight->data);
    view slab, packed = packed_view(weight->data, &l);
    array_rule rule = {"dense", FLOAT_DTYPES, l.n, l.k, .output = true};
    TRY(check_array(s->context, dense, rule, &job.dense));
    TRY(check_apart("dense", &job.dense, "weight", &packed));
    /* The rotation is its own inverse. */
    rows_job steps = activation_steps(&weight->format, &l, weight->data);
    rows_job from_basis = {
        .scatter = steps.gather, .last_factors = steps.first_factors, .hadamard = steps.hadamard};
    TRY(borrow_slab(s, &l, &from_basis, &slab));
    return run_in_basis(s, job, from_basis, slab);
}

nmm_status nmm_dequantize(nmm_context *context, const nmm_weight *weight, const nmm_array *dense,
                          void *stream) {
    CHECK_GIVEN(context);
    scratch s = {.context = context, .stream = stream};
    return scratch_finish(&s, dequantize(&s, weight, dense));
}
