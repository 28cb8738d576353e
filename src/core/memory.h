/* Copies between views, and the temporary memory of one call. */
#ifndef NMM_CORE_MEMORY_H
#define NMM_CORE_MEMORY_H

#include "core/backend.h"

/* Between views of one shape and dtype, on the host or the device, in stream order. */
nmm_status copy_view(nmm_context *context, const view *to, const view *from, void *stream);
/* Into contiguous host memory. Waits for the stream. */
nmm_status fetch_view(nmm_context *context, void *host, const view *from, void *stream);

/* All that a call has taken, so that one place returns it on every path. */
typedef struct scratch {
    nmm_context *context;
    void *stream;
    int count;
    struct {
        void *data;
        bool on_host;
    } held[16];
} scratch;

nmm_status scratch_view(scratch *s, int dtype, int64_t rows, int64_t cols, view *v);
/* Zeroed host memory. */
nmm_status scratch_host(scratch *s, size_t bytes, void **data);
/* A device copy of host bytes. */
nmm_status scratch_upload(scratch *s, const void *host, size_t bytes, const void **data);
/* Returns the memory, and passes `status` on. */
nmm_status scratch_finish(scratch *s, nmm_status status);

#endif
