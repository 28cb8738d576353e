/* Opening a GPU, and its table of functions. */
#include <stdio.h>
#include <stdlib.h>

#include "cuda/configs.h"
#include "cuda/gpu.h"
#include "cuda/libraries.h"
#include "cuda/offline.h"
#include "cuda/recipes.h"

extern const char cuda_digest[]; /* the build writes it */

#define POOL_KEEPS_BYTES (64 << 20) /* so that quantizing layer after layer maps memory once */

static int attribute(const gpu *g, int which) {
    int value = 0;
    driver.device_attribute(&value, which, g->device);
    return value;
}

static nmm_status find_target(gpu *g, const char *forced_arch) {
    int sm = 10 * attribute(g, DEVICE_MAJOR) + attribute(g, DEVICE_MINOR);
    if (sm < OLDEST_ARCH)
        return FAIL(NMM_UNAVAILABLE,
                    "cuda:%d is an sm_%d card; the GPU kernels need Ampere (sm_80) or later, so "
                    "use the device \"cpu\"",
                    g->index, sm);
    g->target = (target){sm, sm, attribute(g, DEVICE_SHARED_PER_SM), attribute(g, DEVICE_SMS)};
    g->l2_bytes = attribute(g, DEVICE_L2_BYTES);
    if (!forced_arch) return NMM_OK;
    target forced;
    TRY(named_target(forced_arch, &forced));
    if (!can_run(sm, &forced))
        return REFUSE("arch: cuda:%d is an sm_%d card, which cannot run %s code", g->index, sm,
                      forced_arch);
    g->target.arch = forced.arch;
    g->target.shared_per_sm = (int)smaller(g->target.shared_per_sm, forced.shared_per_sm);
    return NMM_OK;
}

static nmm_status find_device(gpu *g, int index) {
    int count = 0, current_device = -1;
    void *current = NULL;
    TRY(driver_status(driver.device_count(&count), "counting the GPUs"));
    if (driver.current_context(&current) == 0 && current) driver.current_device(&current_device);
    g->index = index >= 0 ? index : (int)larger(current_device, 0);
    if (g->index >= count)
        return FAIL(NMM_UNAVAILABLE, "there is no cuda:%d; the driver sees %d GPUs", g->index,
                    count);
    TRY(driver_status(driver.device(&g->device, g->index), "opening the GPU"));
    if (g->device == current_device) g->cuda_context = current;
    return NMM_OK;
}

static nmm_status create_pool(gpu *g) {
    if (!attribute(g, DEVICE_HAS_POOLS)) return NMM_OK;
    pool_properties properties = {
        .allocation_type = POOL_PINNED, .location_type = POOL_ON_DEVICE, .device = g->device};
    uint64_t kept = POOL_KEEPS_BYTES;
    visit v;
    TRY(enter_gpu_for_setup(g, &v));
    int result = driver.create_pool(&g->pool, &properties);
    if (result == 0) result = driver.set_pool_attribute(g->pool, POOL_KEPT_BYTES, &kept);
    return leave_gpu(&v, driver_status(result, "making a memory pool"));
}

static nmm_status fill_gpu(gpu *g, int index, const char *arch) {
    TRY(find_device(g, index));
    TRY(find_target(g, arch));
    if (!g->cuda_context) {
        TRY(driver_status(driver.retain_primary(&g->cuda_context, g->device),
                          "starting a CUDA context"));
        g->holds_primary = true;
    }
    return create_pool(g);
}

static void close_gpu(nmm_context *context) {
    gpu *g = gpu_of(context);
    visit v;
    bool entered = g->cuda_context && enter_gpu_for_setup(g, &v) == NMM_OK;
    unload_modules(g);
    if (g->pool) driver.destroy_pool(g->pool);
    if (entered) (void)leave_gpu(&v, NMM_OK);
    if (g->holds_primary) driver.release_primary(g->device);
    free(g);
    context->state = NULL;
}

static nmm_status open_gpu(nmm_context *context, int index, const char *arch) {
    TRY(load_driver());
    gpu *g = calloc(1, sizeof *g);
    if (!g) return NO_MEMORY("a GPU");
    context->state = g;
    nmm_status status = fill_gpu(g, index, arch);
    if (status != NMM_OK) close_gpu(context);
    return status;
}

static void describe_gpu(nmm_context *context, nmm_device_info *info) {
    const gpu *g = gpu_of(context);
    (void)snprintf(info->device, sizeof info->device, "cuda:%d", g->index);
    describe_target(&g->target, info);
    driver.device_name(info->model, sizeof info->model - 1, g->device);
    info->cache_bytes = g->l2_bytes;
}

static void describe_driver(nmm_context *context, char *description, size_t bytes) {
    (void)snprintf(description, bytes, "CUDA %d.%d, on an sm_%d card", driver_version() / 1000,
                   driver_version() % 1000 / 10, gpu_of(context)->target.real_sm);
}

static int count_gpus(void) {
    int count = 0;
    if (load_driver() == NMM_OK) driver.device_count(&count);
    return count;
}

static void list_configs(nmm_context *context, const problem *p, config_list *list) {
    list_target_configs(&gpu_of(context)->target, p, list);
}

static int default_config(nmm_context *context, const problem *p, const config_list *list) {
    return cheapest_config(&gpu_of(context)->target, p, list);
}

static void write_recipe(nmm_context *context, const problem *p, const config *c,
                         char recipe[RECIPE_BYTES]) {
    const target *t = &gpu_of(context)->target;
    geometry g = config_geometry(t, p, c);
    product_recipe(t, p, &g, recipe);
}

const backend cuda_backend = {
    .name = "cuda",
    .digest = cuda_digest,
    .compiles = true,
    .open = open_gpu,
    .close = close_gpu,
    .describe = describe_gpu,
    .describe_driver = describe_driver,
    .count_devices = count_gpus,
    .describe_compiler = nvrtc_describe,
    .open_library = open_cuda_library,
    .offline = gpu_offline_backend,
    .list_configs = list_configs,
    .default_config = default_config,
    .compile = gpu_compile,
    .write_recipe = write_recipe,
    .workspace_bytes = gpu_workspace_bytes,
    .launch = gpu_launch,
    .time_batches = gpu_time_batches,
    .is_capturing = gpu_is_capturing,
    .run_rows_job = gpu_run_rows_job,
    .run_weight_job = gpu_run_weight_job,
    .run_moe_step = gpu_run_moe_step,
    .check_memory = gpu_check_memory,
    .allocate = gpu_allocate,
    .release = gpu_release,
    .borrow = gpu_borrow,
    .give_back = gpu_give_back,
    .copy = gpu_copy,
    .fill = gpu_fill,
    .synchronize = gpu_synchronize,
};
