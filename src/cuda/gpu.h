/* One open GPU, and the functions that make up its back end. */
#ifndef NMM_CUDA_GPU_H
#define NMM_CUDA_GPU_H

#include "core/context.h"
#include "cuda/driver.h"
#include "cuda/target.h"

typedef struct gpu {
    int index, device;
    void *cuda_context;
    bool holds_primary;
    void *pool; /* for borrowed memory; NULL on a device that has no pools */
    target target;
    int l2_bytes;
    lock modules_lock;
    struct module *modules;
} gpu;

static inline gpu *gpu_of(const nmm_context *context) { return context->state; }

/* Between these two, the GPU's CUDA context is current. `leave_gpu` passes `status` on. */
typedef struct visit {
    bool pushed;
    int capture_mode; /* to restore; -1 if it was left alone */
} visit;

nmm_status enter_gpu(const gpu *g, visit *v);
/* Also allows calls that a capture on some stream would forbid, such as loading a module. */
nmm_status enter_gpu_for_setup(const gpu *g, visit *v);
nmm_status leave_gpu(const visit *v, nmm_status status);

/* Kernel `name` of the module that `recipe` compiles to. It stays loaded until the GPU is closed.
 */
nmm_status load_function(nmm_context *context, const char *recipe, const char *name,
                         int shared_bytes, void **function);
nmm_status load_weight_job(nmm_context *context, const weight_job *job, void **function);
void unload_modules(gpu *g);

typedef struct launch_shape {
    int64_t grid_x, grid_y;
    int threads, thread_rows, shared_bytes;
    bool clustered; /* grid_y is a cluster */
    bool overlaps;  /* it may start before the stream's previous kernel ends */
} launch_shape;

/* A thread for each octet of a row, and CTAs that walk the rows. */
launch_shape octet_grid(const gpu *g, const view *matrix);
/* The GPU's context is current. */
nmm_status launch_function(const gpu *g, void *function, launch_shape shape, void **arguments,
                           void *stream);

nmm_status gpu_check_memory(nmm_context *context, const char *name, const void *data);
nmm_status gpu_allocate(nmm_context *context, size_t bytes, void **data);
nmm_status gpu_release(nmm_context *context, void *data);
nmm_status gpu_borrow(nmm_context *context, size_t bytes, void *stream, void **data);
void gpu_give_back(nmm_context *context, void *data, void *stream);
nmm_status gpu_copy(nmm_context *context, void *to, size_t to_pitch, const void *from,
                    size_t from_pitch, size_t bytes, size_t rows, void *stream);
nmm_status gpu_fill(nmm_context *context, void *to, uint8_t byte, size_t bytes, void *stream);
nmm_status gpu_synchronize(nmm_context *context, void *stream);
nmm_status gpu_time_batches(nmm_context *context, timed_run run, void *argument,
                            timed_batch *batches, int count);
bool gpu_is_capturing(nmm_context *context, void *stream);

nmm_status gpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made);
size_t gpu_workspace_bytes(const kernel *k, int64_t m);
nmm_status gpu_launch(nmm_context *context, const kernel *k, const operands *o);
nmm_status gpu_run_rows_job(nmm_context *context, const rows_job *job, void *stream);
nmm_status load_moe_kernel(nmm_context *context, const moe_job *job, const char *name,
                           void **function);
nmm_status gpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream);
nmm_status gpu_run_weight_job(nmm_context *context, const weight_job *job, void *stream);

#endif
