#include "cli/stage.h"

#define COPY_ALIGNMENT 1024
#define ASSUMED_CACHE_BYTES ((int64_t)64 << 20)
/* Beyond this many launches a graph is slow to build, and only a toy of a layer needs them. */
#define MAX_COPIES 8192

nmm_status stage_reserve(stage *s, int which, size_t bytes) {
    buffer *b = &s->buffers[which];
    if (bytes <= b->bytes) return NMM_OK;
    if (b->data) TRY(nmm_free(s->device, b->data));
    *b = (buffer){0};
    TRY(nmm_allocate(s->device, bytes, (void **)&b->data));
    b->bytes = bytes;
    return NMM_OK;
}

/* Doubles the first `filled` bytes until there are `bytes`. */
static nmm_status repeat(stage *s, uint8_t *data, size_t filled, size_t bytes) {
    for (; filled < bytes; filled *= 2)
        TRY(nmm_copy(s->device, data + filled, data,
                     filled < bytes - filled ? filled : bytes - filled, NULL));
    return NMM_OK;
}

nmm_status stage_rows(stage *s, int which, const nmm_array *period, int64_t rows,
                      nmm_array *placed) {
    *placed = *period;
    if (!period->data) return NMM_OK;
    size_t row_bytes = elements_bytes(period->dtype, period->row_stride);
    size_t given = row_bytes * (size_t)smaller(period->rows, rows),
           bytes = row_bytes * (size_t)rows;
    TRY(stage_reserve(s, which, bytes));
    placed->data = s->buffers[which].data;
    placed->rows = rows;
    TRY(nmm_copy(s->device, placed->data, period->data, given, NULL));
    return repeat(s, placed->data, given, bytes);
}

static nmm_status reserve_copies(stage *s, size_t bytes) {
    int64_t cache = s->info.cache_bytes ? s->info.cache_bytes : ASSUMED_CACHE_BYTES;
    int64_t stride = round_up((int64_t)bytes, COPY_ALIGNMENT);
    s->weight_stride = (size_t)stride;
    s->weight_copies = (int)smaller(ceil_div(2 * cache + cache / 8, stride), MAX_COPIES);
    s->next_copy = 0;
    return stage_reserve(s, WEIGHTS, s->weight_stride * (size_t)s->weight_copies);
}

static nmm_status make_copies(stage *s) {
    return repeat(s, s->buffers[WEIGHTS].data, s->weight_stride,
                  s->weight_stride * (size_t)s->weight_copies);
}

nmm_status stage_packed_weight(stage *s, const ref_weight *period, int64_t n) {
    nmm_weight weight = {.format = period->format};
    weight.format.n = n;
    nmm_format_info info;
    TRY(nmm_format_describe(&weight.format, &info));
    nmm_plain host = callers_plain(period), plain = {.byte_codes = 1};
    TRY(stage_rows(s, CODES, &host.codes, n, &plain.codes));
    TRY(stage_rows(s, SCALES, &host.scales, ceil_div(n, period->scale_rows), &plain.scales));
    TRY(stage_rows(s, ZEROS, &host.zeros, n, &plain.zeros));
    TRY(stage_rows(s, TABLE, &host.table, host.table.rows, &plain.table));
    TRY(reserve_copies(s, info.packed_bytes));
    weight.data = s->buffers[WEIGHTS].data;
    weight.bytes = info.packed_bytes;
    TRY(nmm_pack(s->device, &plain, &weight, NULL));
    return make_copies(s);
}

nmm_status stage_dense_weight(stage *s, const nmm_array *period, int64_t n) {
    nmm_array placed;
    TRY(reserve_copies(s, elements_bytes(period->dtype, n * period->cols)));
    TRY(stage_rows(s, WEIGHTS, period, n, &placed));
    return make_copies(s);
}

void *next_weight(stage *s) {
    s->next_copy = (s->next_copy + 1) % s->weight_copies;
    return s->buffers[WEIGHTS].data + s->weight_stride * (size_t)s->next_copy;
}

void stage_close(stage *s) {
    for (int i = 0; i < BUFFERS; i++)
        if (s->buffers[i].data) nmm_free(s->device, s->buffers[i].data);
}
