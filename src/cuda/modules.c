/* The kernels that a GPU has loaded, and launching them. */
#include <stdlib.h>

#include "cuda/compiler.h"
#include "cuda/gpu.h"

typedef struct module {
    struct module *next;
    lock lock;    /* held while it compiles, so that other modules can meanwhile */
    void *handle; /* NULL until it is loaded */
    size_t length;
    char recipe[];
} module;

static module *find_or_add(gpu *g, const char *recipe) {
    size_t length = strlen(recipe);
    take_lock(&g->modules_lock);
    module *m = g->modules;
    while (m && (m->length != length || memcmp(m->recipe, recipe, length) != 0)) m = m->next;
    if (!m) {
        m = calloc(1, sizeof *m + length);
        if (m) {
            memcpy(m->recipe, recipe, m->length = length);
            m->next = g->modules;
            g->modules = m;
        }
    }
    release_lock(&g->modules_lock);
    return m;
}

static nmm_status loading_status(int result, const char *doing) {
    if (result != ERROR_CAPTURING) return driver_status(result, doing);
    return FAIL(
        NMM_DEVICE_FAILED,
        "this driver cannot load a kernel during a graph's capture; make the same call once "
        "before the capture, as a warm-up, or update to a driver for CUDA 12.3 or later");
}

static nmm_status load_module(nmm_context *context, const char *recipe, module *m) {
    blob cubin;
    TRY(obtain_cubin(context, recipe, gpu_of(context)->target.real_sm, &cubin));
    void *handle = NULL;
    nmm_status status = loading_status(driver.load_module(&handle, cubin.data), "loading a kernel");
    free(cubin.data);
    if (status == NMM_OK) m->handle = handle;
    return status;
}

/* With no device, the kernel only goes to the cache, and the module stands for its function. */
static nmm_status compile_only(nmm_context *context, const char *recipe, module *m,
                               void **function) {
    blob cubin = {0};
    take_lock(&m->lock);
    nmm_status status =
        m->handle ? NMM_OK : obtain_cubin(context, recipe, gpu_of(context)->target.real_sm, &cubin);
    if (status == NMM_OK) *function = m->handle = m;
    release_lock(&m->lock);
    free(cubin.data);
    return status;
}

nmm_status load_function(nmm_context *context, const char *recipe, const char *name,
                         int shared_bytes, void **function) {
    module *m = find_or_add(gpu_of(context), recipe);
    if (!m) return NO_MEMORY("a kernel");
    if (!gpu_of(context)->cuda_context) return compile_only(context, recipe, m, function);
    visit v;
    TRY(enter_gpu_for_setup(gpu_of(context), &v));
    take_lock(&m->lock);
    nmm_status status = m->handle ? NMM_OK : load_module(context, recipe, m);
    if (status == NMM_OK) {
        int result = driver.module_function(function, m->handle, name);
        if (result == 0 && shared_bytes)
            result = driver.set_function_attribute(*function, FUNCTION_MAX_SHARED, shared_bytes);
        status = loading_status(result, "preparing a kernel");
    }
    release_lock(&m->lock);
    return leave_gpu(&v, status);
}

void unload_modules(gpu *g) {
    if (g->modules && g->cuda_context) driver.synchronize_context(); /* some may still be running */
    while (g->modules) {
        module *m = g->modules;
        g->modules = m->next;
        if (m->handle && g->cuda_context) driver.unload_module(m->handle);
        free(m);
    }
}

static bool can_overlap(const gpu *g, void *stream) {
    if (!overlaps_launches(&g->target)) return false;
    int capturing = 0;
    return driver_version() >= FULL_CAPTURE_DRIVER ||
           (driver.stream_is_capturing(stream, &capturing) == 0 && !capturing);
}

launch_shape octet_grid(const gpu *g, const view *matrix) {
    const int most_threads = 128,
              threads_per_sm = 4096; /* twice its room, so that SMs end together */
    int64_t octets = ceil_div(matrix->cols, 8), across = ceil_div(octets, most_threads);
    int64_t down = ceil_div((int64_t)g->target.sms * threads_per_sm, octets);
    return (launch_shape){.grid_x = smaller(matrix->rows, down),
                          .grid_y = across,
                          .threads = (int)round_up(ceil_div(octets, across), 32),
                          .overlaps = true};
}

nmm_status launch_function(const gpu *g, void *function, launch_shape shape, void **arguments,
                           void *stream) {
    launch_attribute attributes[2];
    launch_config config = {
        .grid = {(unsigned)shape.grid_x, (unsigned)larger(shape.grid_y, 1), 1},
        .block = {(unsigned)shape.threads, (unsigned)larger(shape.thread_rows, 1), 1},
        .shared_bytes = (unsigned)shape.shared_bytes,
        .stream = stream,
        .attributes = attributes};
    if (shape.clustered)
        attributes[config.attribute_count++] =
            (launch_attribute){LAUNCH_CLUSTER, {1, config.grid[1], 1}};
    if (shape.overlaps && can_overlap(g, stream))
        attributes[config.attribute_count++] = (launch_attribute){LAUNCH_OVERLAP, {1}};
    return driver_status(driver.launch(&config, function, arguments, NULL), "launching a kernel");
}
