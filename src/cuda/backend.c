#include "core/backend.h"
#include "core/error.h"

static nmm_status open_gpu(nmm_context *context, int index, const char *arch) {
    (void)context, (void)index, (void)arch;
    return FAIL(NMM_UNAVAILABLE, "this build has no CUDA back end");
}

const backend cuda_backend = {.name = "cuda", .open = open_gpu};
