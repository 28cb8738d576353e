#include "tune/buffers.h"

#include "core/interrupt.h"

#define COPY_ALIGNMENT 1024
#define ASSUMED_CACHE_BYTES ((int64_t)64 << 20)
#define MAX_COPIES 8192 /* only a toy of a layer would need more */

size_t row_pitch(const nmm_array *a) {
    return (size_t)ceil_div(a->row_stride * dtype_bits((int)a->dtype), 8);
}

nmm_status reserve_buffer(buffers *b, int which, size_t bytes) {
    buffer *one = &b->of[which];
    if (bytes <= one->bytes) return NMM_OK;
    if (one->data) TRY(nmm_free(b->device, one->data));
    *one = (buffer){0};
    TRY(nmm_allocate(b->device, bytes, (void **)&one->data));
    one->bytes = bytes;
    return NMM_OK;
}

/* Doubles the first `filled` bytes until there are `bytes`. */
static nmm_status repeat(buffers *b, uint8_t *data, size_t filled, size_t bytes) {
    for (size_t part; filled < bytes; filled += part) {
        TRY(check_interrupt(b->device));
        part = filled < bytes - filled ? filled : bytes - filled;
        TRY(b->device->backend->copy(b->device, data + filled, part, data, part, part, 1, NULL));
    }
    return NMM_OK;
}

nmm_status repeat_rows(buffers *b, int which, const nmm_array *period, int64_t rows,
                       nmm_array *placed) {
    *placed = *period;
    if (!period->data) return NMM_OK;
    size_t row_bytes = row_pitch(period);
    size_t given = row_bytes * (size_t)smaller(period->rows, rows),
           bytes = row_bytes * (size_t)rows;
    TRY(reserve_buffer(b, which, bytes));
    placed->data = b->of[which].data;
    placed->rows = rows;
    TRY(nmm_copy(b->device, placed->data, period->data, given, NULL));
    return repeat(b, placed->data, given, bytes);
}

static nmm_status reserve_copies(buffers *b, size_t bytes) {
    int64_t cache = b->cache_bytes ? b->cache_bytes : ASSUMED_CACHE_BYTES;
    int64_t stride = round_up((int64_t)bytes, COPY_ALIGNMENT);
    b->weight_stride = (size_t)stride;
    b->weight_copies = (int)smaller(ceil_div(2 * cache + cache / 8, stride), MAX_COPIES);
    b->next_copy = 0;
    return reserve_buffer(b, WEIGHTS, b->weight_stride * (size_t)b->weight_copies);
}

static nmm_status make_copies(buffers *b) {
    return repeat(b, b->of[WEIGHTS].data, b->weight_stride,
                  b->weight_stride * (size_t)b->weight_copies);
}

nmm_status load_packed_weight(buffers *b, const nmm_format *format, const nmm_plain *period) {
    nmm_weight weight = {.format = *format};
    nmm_format_info info;
    TRY(nmm_format_describe(format, &info));
    nmm_plain plain = {.byte_codes = period->byte_codes};
    TRY(repeat_rows(b, CODES, &period->codes, format->n, &plain.codes));
    TRY(repeat_rows(b, SCALES, &period->scales, info.plain.scales.rows, &plain.scales));
    TRY(repeat_rows(b, ZEROS, &period->zeros, format->n, &plain.zeros));
    TRY(repeat_rows(b, ROW_SCALES, &period->row_scales, format->n, &plain.row_scales));
    TRY(repeat_rows(b, SUPER_SCALES, &period->super_scales, format->n, &plain.super_scales));
    TRY(repeat_rows(b, TABLE, &period->table, period->table.rows, &plain.table));
    TRY(repeat_rows(b, PERM, &period->perm, 1, &plain.perm));
    TRY(reserve_copies(b, info.packed_bytes));
    weight.data = b->of[WEIGHTS].data;
    weight.bytes = info.packed_bytes / (size_t)larger(format->experts, 1);
    weight.format.experts = 0;
    TRY(nmm_pack(b->device, &plain, &weight, NULL));
    TRY(repeat(b, weight.data, weight.bytes, info.packed_bytes));
    return make_copies(b);
}

nmm_status load_dense_weight(buffers *b, const nmm_array *period, int64_t n) {
    nmm_array placed;
    TRY(reserve_copies(b, (size_t)n * row_pitch(period)));
    TRY(repeat_rows(b, WEIGHTS, period, n, &placed));
    return make_copies(b);
}

void *next_weight(buffers *b) {
    b->next_copy = (b->next_copy + 1) % b->weight_copies;
    return b->of[WEIGHTS].data + b->weight_stride * (size_t)b->next_copy;
}

void free_buffers(buffers *b) {
    for (int i = 0; i < BUFFERS; i++)
        if (b->of[i].data) nmm_free(b->device, b->of[i].data);
}
