/* Making the GPU's CUDA context current for the length of a call. */
#include "cuda/gpu.h"

nmm_status enter_gpu(const gpu *g, visit *v) {
    void *current;
    *v = (visit){.capture_mode = -1};
    TRY(driver_status(driver.current_context(&current), "reading the CUDA context"));
    v->pushed = current != g->cuda_context;
    if (!v->pushed) return NMM_OK;
    return driver_status(driver.push_context(g->cuda_context), "entering the CUDA context");
}

nmm_status enter_gpu_for_setup(const gpu *g, visit *v) {
    TRY(enter_gpu(g, v));
    int mode = CAPTURE_RELAXED;
    if (driver.exchange_capture_mode(&mode) == 0) v->capture_mode = mode;
    return NMM_OK;
}

nmm_status leave_gpu(const visit *v, nmm_status status) {
    int mode = v->capture_mode;
    void *popped;
    if (mode >= 0) driver.exchange_capture_mode(&mode);
    if (v->pushed) driver.pop_context(&popped);
    return status;
}
