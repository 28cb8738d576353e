/* Joining weights along N: each part is unpacked into its rows of one plain weight. */
#include <inttypes.h>
#include <stdio.h>

#include "core/check.h"
#include "format/format.h"
#include "weights/weight_parts.h"

static nmm_status check_parts(nmm_context *context, const nmm_weight *parts, int64_t count,
                              const nmm_weight *joined, const layout *whole) {
    view output = packed_view(joined->data, whole);
    int64_t rows = 0;
    for (int64_t i = 0; i < count; i++) {
        char name[NMM_NAME_BYTES];
        layout l;
        (void)snprintf(name, sizeof name, "parts[%" PRId64 "]", i);
        TRY(check_weight(context, name, &parts[i], &l));
        nmm_format format = parts[i].format;
        format.n = whole->n;
        if (!formats_equal(&format, &joined->format))
            return REFUSE(
                "%s: its scheme, K, scale dtype, smoothing, perm and x_scale must be those "
                "of the joined weight",
                name);
        if (i + 1 < count && l.n % l.scale_rows)
            return REFUSE("%s: its N is %" PRId64 "; its scales need a multiple of %d to be joined",
                          name, l.n, l.scale_rows);
        view input = packed_view(parts[i].data, &l);
        TRY(check_apart("joined", &output, name, &input));
        rows += l.n;
    }
    if (rows == whole->n) return NMM_OK;
    return REFUSE("joined: its N is %" PRId64 "; the parts have %" PRId64 " rows", whole->n, rows);
}

static view from_row(view v, int64_t row) {
    if (v.data) v.data = view_address(&v, row, 0);
    return v;
}

static nmm_status concat(scratch *s, const nmm_weight *parts, int64_t count,
                         const nmm_weight *joined) {
    layout whole, l;
    TRY(check_weight(s->context, "joined", joined, &whole));
    TRY(check_parts(s->context, parts, count, joined, &whole));
    weight_job pack = whole_weight_job(TASK_PACK, &whole, joined->data);
    TRY(scratch_view(s, NMM_U8, whole.n, ceil_div(whole.k * whole.bits, 8), &pack.codes));
    TRY(borrow_scales(s, &pack));
    size_t trailer_bytes = (size_t)(whole.bytes - whole.table_at);
    void *first, *other;
    TRY(scratch_host(s, trailer_bytes, &first));
    TRY(scratch_host(s, trailer_bytes, &other));

    for (int64_t i = 0, row = 0; i < count; i++, row += l.n) {
        TRY(format_layout(&parts[i].format, &l));
        weight_job unpack = whole_weight_job(TASK_UNPACK, &l, parts[i].data);
        TRY(nmm_copy(s->context, i ? other : first, unpack.packed + l.table_at, trailer_bytes,
                     s->stream));
        if (i && memcmp(first, other, trailer_bytes) != 0)
            return REFUSE("parts[%" PRId64 "]: its smoothing, table, perm and x_scale must be "
                          "those of parts[0]",
                          i);
        unpack.codes = from_row(pack.codes, row);
        unpack.scales = from_row(pack.scales, scale_row(&l, row));
        unpack.zeros = from_row(pack.zeros, row);
        unpack.row_scales = from_row(pack.row_scales, row);
        unpack.super_scales = from_row(pack.super_scales, row);
        TRY(run_job(s, &unpack));
    }
    TRY(run_job(s, &pack));
    return nmm_copy(s->context, pack.packed + whole.table_at, first, trailer_bytes, s->stream);
}

nmm_status nmm_concat(nmm_context *context, const nmm_weight *parts, int64_t count,
                      const nmm_weight *joined, void *stream) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(parts);
    if (count < 1) return REFUSE("count: it is %" PRId64 "; there must be a part to join", count);
    scratch s = {.context = context, .stream = stream};
    return scratch_finish(&s, concat(&s, parts, count, joined));
}
