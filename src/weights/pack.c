/* Between the plain layout and the packed one. */
#include <stdio.h>

#include "core/check.h"
#include "core/context.h"
#include "format/format.h"
#include "weights/values.h"

/* Checks the codes, scales and zeros, and puts them in the job. */
static nmm_status take_members(nmm_context *context, const nmm_plain *plain, nmm_plain shapes,
                               weight_job *job) {
    CHECK_RESERVED("plain", plain);
    bool output = job->task == TASK_UNPACK;
    job->byte_codes = plain->byte_codes != 0;
    if (job->byte_codes) shapes.codes.cols = job->layout.k;
    TRY(check_member(context, "codes", &plain->codes, &shapes.codes, output, &job->codes));
    TRY(check_member(context, "scales", &plain->scales, &shapes.scales, output, &job->scales));
    TRY(check_member(context, "zeros", &plain->zeros, &shapes.zeros, output, &job->zeros));
    TRY(check_member(context, "row_scales", &plain->row_scales, &shapes.row_scales, output,
                     &job->row_scales));
    TRY(check_member(context, "super_scales", &plain->super_scales, &shapes.super_scales, output,
                     &job->super_scales));
    view packed = packed_view(job->packed, &job->layout);
    TRY(check_apart("super_scales", &job->super_scales, "weight", &packed));
    TRY(check_apart("row_scales", &job->row_scales, "weight", &packed));
    TRY(check_apart("codes", &job->codes, "weight", &packed));
    TRY(check_apart("scales", &job->scales, "weight", &packed));
    return check_apart("zeros", &job->zeros, "weight", &packed);
}

static nmm_status check_values(scratch *s, const weight_job *job) {
    const layout *l = &job->layout;
    char too_large[NMM_NAME_BYTES];
    (void)snprintf(too_large, sizeof too_large, "at %d bits it must be below %d", l->bits,
                   1 << l->bits);
    if (l->values == VALUES_E4M3)
        TRY(check_bytes_below(s, "codes", &job->codes, 0x7F, 0x7F, "that is NaN in e4m3"));
    if (l->bits < 8 && job->byte_codes)
        TRY(check_bytes_below(s, "codes", &job->codes, 0xFF, 1 << l->bits, too_large));
    if (l->bits < 8 && l->has_zeros)
        TRY(check_bytes_below(s, "zeros", &job->zeros, 0xFF, 1 << l->bits, too_large));
    if (l->is_sparse) TRY(check_sparse(s, *job));
    if (has_two_scales(l)) TRY(check_finite(s, "row_scales", &job->row_scales));
    if (l->super_scales) return check_finite(s, "super_scales", &job->super_scales);
    if (l->has_offsets) TRY(check_scales(s, l, "zeros", &job->zeros));
    return check_scales(s, l, "scales", &job->scales);
}

/* The table and x_scale go from the caller's memory to the weight, with no visit to the host. */
static nmm_status pack_unchecked(const scratch *s, const nmm_plain *plain, const nmm_format *format,
                                 const weight_job *job) {
    const layout *l = &job->layout;
    nmm_plain shapes = plain_shapes(format, l);
    view table, x_scale, absent;
    if (format->has_perm)
        return REFUSE("unchecked: the format has a permutation, which must be checked");
    if (format->has_smoothing)
        return REFUSE("unchecked: the format has smoothing, which must be checked");
    TRY(check_member(s->context, "table", &plain->table, &shapes.table, false, &table));
    TRY(check_member(s->context, "x_scale", &plain->x_scale, &shapes.x_scale, false, &x_scale));
    TRY(check_member(s->context, "perm", &plain->perm, &shapes.perm, false, &absent));
    TRY(check_member(s->context, "smoothing", &plain->smoothing, &shapes.smoothing, false,
                     &absent));
    const float *built_in = family_of(format->family)->table;
    if (built_in) table = dense_view((void *)built_in, NMM_F32, 1, l->table_floats);
    TRY(run_job(s, job));
    if (table.data) {
        view to = dense_view(job->packed + l->table_at, NMM_F32, table.rows, table.cols);
        TRY(copy_view(s->context, &to, &table, s->stream));
    }
    if (!x_scale.data) return NMM_OK;
    view to = dense_view(job->packed + l->x_scale_at, NMM_F32, 1, 1);
    size_t padded = (size_t)(l->by_column_at - l->x_scale_at);
    TRY(s->context->backend->fill(s->context, to.data, 0, padded, s->stream));
    return copy_view(s->context, &to, &x_scale, s->stream);
}

static nmm_status pack(scratch *s, const nmm_plain *plain, const nmm_weight *weight) {
    layout l;
    trailer t;
    TRY(check_weight(s->context, "weight", weight, &l));
    weight_job job = whole_weight_job(TASK_PACK, &l, weight->data);
    TRY(take_members(s->context, plain, plain_shapes(&weight->format, &l), &job));
    if (plain->unchecked) return pack_unchecked(s, plain, &weight->format, &job);
    TRY(read_trailer(s, &weight->format, &l, plain, &t));
    TRY(check_values(s, &job));
    TRY(run_job(s, &job));
    return nmm_copy(s->context, job.packed + l.table_at, t.bytes, t.size, s->stream);
}

nmm_status nmm_pack(nmm_context *context, const nmm_plain *plain, const nmm_weight *weight,
                    void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(plain);
    scratch s = {.context = context, .stream = stream};
    return scratch_finish(&s, pack(&s, plain, weight));
}

nmm_status nmm_unpack(nmm_context *context, const nmm_weight *weight, const nmm_plain *plain,
                      void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(plain);
    layout l;
    TRY(check_weight(context, "weight", weight, &l));
    nmm_plain shapes = plain_shapes(&weight->format, &l);
    weight_job job = whole_weight_job(TASK_UNPACK, &l, weight->data);
    TRY(take_members(context, plain, shapes, &job));

    const struct {
        const char *name;
        const nmm_array *given, *shape;
        int64_t at;
    } members[] = {{"table", &plain->table, &shapes.table, l.table_at},
                   {"x_scale", &plain->x_scale, &shapes.x_scale, l.x_scale_at},
                   {"perm", &plain->perm, &shapes.perm, l.by_column_at},
                   {"smoothing", &plain->smoothing, &shapes.smoothing, l.by_column_at}};
    view to[COUNT_OF(members)], packed = packed_view(job.packed, &l);
    for (int i = 0; i < COUNT_OF(members); i++) {
        const char *name = members[i].name;
        TRY(check_member(context, name, members[i].given, members[i].shape, true, &to[i]));
        TRY(check_apart(name, &to[i], "weight", &packed));
    }
    for (int i = 0; i < COUNT_OF(members); i++) {
        view from = dense_view(job.packed + members[i].at, to[i].dtype, to[i].rows, to[i].cols);
        if (to[i].data) TRY(copy_view(context, &to[i], &from, stream));
    }
    scratch s = {.context = context, .stream = stream};
    bool wanted = job.codes.data || job.scales.data || job.zeros.data || job.row_scales.data ||
                  job.super_scales.data;
    return wanted ? run_job(&s, &job) : NMM_OK;
}
