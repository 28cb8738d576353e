#include "core/memory.h"

#include <stdlib.h>

#include "core/check.h"
#include "core/context.h"

nmm_status nmm_allocate(nmm_context *context, size_t bytes, void **data) {
    CHECK_GIVEN(context);
    CHECK_GIVEN(data);
    return context->backend->allocate(context, bytes ? bytes : 1, data);
}

nmm_status nmm_free(nmm_context *context, void *data) {
    CHECK_GIVEN(context);
    return data ? context->backend->release(context, data) : NMM_OK;
}

nmm_status nmm_copy(nmm_context *context, void *to, const void *from, size_t bytes, void *stream) {
    CHECK_GIVEN(context);
    if (bytes) {
        CHECK_GIVEN(to);
        CHECK_GIVEN(from);
        TRY(context->backend->copy(context, to, bytes, from, bytes, bytes, 1, stream));
    }
    return nmm_synchronize(context, stream);
}

nmm_status nmm_synchronize(nmm_context *context, void *stream) {
    CHECK_GIVEN(context);
    return context->backend->synchronize(context, stream);
}

nmm_status copy_view(nmm_context *context, const view *to, const view *from, void *stream) {
    size_t size = (size_t)dtype_bits(from->dtype) / 8;
    size_t rows = (size_t)from->rows, cols = (size_t)from->cols;
    const backend *b = context->backend;
    if (to->col_stride == 1 && from->col_stride == 1 && from->row_stride >= from->cols)
        return b->copy(context, to->data, (size_t)to->row_stride * size, from->data,
                       (size_t)from->row_stride * size, cols * size, rows, stream);
    for (int64_t row = 0; row < from->rows; row++)
        TRY(b->copy(context, view_address(to, row, 0), (size_t)to->col_stride * size,
                    view_address(from, row, 0), (size_t)from->col_stride * size, size, cols,
                    stream));
    return NMM_OK;
}

nmm_status fetch_view(nmm_context *context, void *host, const view *from, void *stream) {
    view to = dense_view(host, from->dtype, from->rows, from->cols);
    TRY(copy_view(context, &to, from, stream));
    return nmm_synchronize(context, stream);
}

static nmm_status add_slot(scratch *s, bool on_host) {
    if (s->count == COUNT_OF(s->held)) return FAIL(NMM_OUT_OF_MEMORY, "too many scratch buffers");
    s->held[s->count].data = NULL;
    s->held[s->count++].on_host = on_host;
    return NMM_OK;
}

nmm_status scratch_view(scratch *s, int dtype, int64_t rows, int64_t cols, view *v) {
    TRY(add_slot(s, false));
    void **data = &s->held[s->count - 1].data;
    size_t bytes = (size_t)(rows * cols * dtype_bits(dtype) / 8);
    TRY(s->context->backend->borrow(s->context, bytes, s->stream, data));
    *v = dense_view(*data, dtype, rows, cols);
    return NMM_OK;
}

nmm_status scratch_host(scratch *s, size_t bytes, void **data) {
    TRY(add_slot(s, true));
    *data = s->held[s->count - 1].data = calloc(bytes ? bytes : 1, 1);
    return *data ? NMM_OK : NO_MEMORY("scratch space");
}

nmm_status scratch_upload(scratch *s, const void *host, size_t bytes, const void **data) {
    view v;
    TRY(scratch_view(s, NMM_U8, 1, (int64_t)bytes, &v));
    *data = v.data;
    return nmm_copy(s->context, v.data, host, bytes, s->stream);
}

nmm_status scratch_finish(scratch *s, nmm_status status) {
    while (s->count--) {
        void *data = s->held[s->count].data;
        if (s->held[s->count].on_host) free(data);
        else if (data) s->context->backend->give_back(s->context, data, s->stream);
    }
    return status;
}
