/* What a build without the CUDA back end says of NVIDIA's libraries. */
#include "core/error.h"
#include "cuda/libraries.h"

__attribute__((weak)) void *open_cuda_library(const char *soname) {
    (void)soname;
    return NULL;
}

__attribute__((weak)) nmm_status nvrtc_describe(char *text, size_t bytes) {
    if (bytes) *text = 0;
    return FAIL(NMM_UNAVAILABLE, "this build has no CUDA back end");
}
