/* A GPU's memory. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "cuda/gpu.h"

#define MAX_PITCH INT32_MAX

/* Makes one driver call in the GPU's context, and returns its status. */
#define RETURN_FROM_GPU(enter, call, doing)                                                        \
    visit v;                                                                                       \
    TRY(enter(gpu_of(context), &v));                                                               \
    return leave_gpu(&v, driver_status(call, doing))

typedef struct residence {
    unsigned type, managed; /* the type is 0 for memory that CUDA does not know */
    int device;
} residence;

static int find_residence(const void *data, residence *r) {
    *r = (residence){0};
    int attributes[] = {POINTER_MEMORY_TYPE, POINTER_IS_MANAGED, POINTER_DEVICE};
    void *values[] = {&r->type, &r->managed, &r->device};
    return driver.pointer_attributes(COUNT_OF(attributes), attributes, values, data);
}

/* CUDA does not know an address that a graph under capture has allocated. It lies in the driver's
 * reserve, which is mapped, but which the host cannot read. */
static bool is_in_reserve(const void *data) {
    char *byte = (char *)data, *page = byte - (uintptr_t)data % (uintptr_t)getpagesize();
    unsigned char ignored;
    if (mincore(page, 1, &ignored) != 0) return false;
    struct iovec to = {&ignored, 1}, from = {byte, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

nmm_status gpu_check_memory(nmm_context *context, const char *name, const void *data) {
    const gpu *g = gpu_of(context);
    residence r;
    TRY(driver_status(find_residence(data, &r), "looking up an address"));
    if (r.type == MEMORY_DEVICE && !r.managed && r.device != g->index)
        return REFUSE("%s: it is on cuda:%d; it must be on cuda:%d", name, r.device, g->index);
    if (r.type || is_in_reserve(data)) return NMM_OK;
    return REFUSE("%s: %p is not GPU memory; it must be on cuda:%d", name, data, g->index);
}

nmm_status gpu_allocate(nmm_context *context, size_t bytes, void **data) {
    RETURN_FROM_GPU(enter_gpu_for_setup, driver.allocate(data, bytes), "allocating GPU memory");
}

nmm_status gpu_release(nmm_context *context, void *data) {
    RETURN_FROM_GPU(enter_gpu_for_setup, driver.free(data), "freeing GPU memory");
}

nmm_status gpu_borrow(nmm_context *context, size_t bytes, void *stream, void **data) {
    void *pool = gpu_of(context)->pool;
    if (!pool) return gpu_allocate(context, bytes, data);
    RETURN_FROM_GPU(enter_gpu_for_setup, driver.allocate_in_order(data, bytes, pool, stream),
                    "allocating GPU memory");
}

/* Reports nothing, so that the message of the caller's own failure survives. */
void gpu_give_back(nmm_context *context, void *data, void *stream) {
    visit v;
    if (enter_gpu_for_setup(gpu_of(context), &v) != NMM_OK) return;
    if (gpu_of(context)->pool) driver.free_in_order(data, stream);
    else if (driver.synchronize(stream) == 0) driver.free(data);
    (void)leave_gpu(&v, NMM_OK);
}

static copy_side side_at(const void *data, size_t pitch) {
    return (copy_side){.memory_type = MEMORY_UNIFIED, .device = data, .pitch = pitch};
}

static int copy_rows(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t bytes,
                     size_t rows, void *stream) {
    if (rows == 1 || (to_pitch == bytes && from_pitch == bytes))
        return driver.copy(to, from, bytes * rows, stream);
    if (to_pitch <= MAX_PITCH && from_pitch <= MAX_PITCH) {
        copy_2d copy = {side_at(from, from_pitch), side_at(to, to_pitch), bytes, rows};
        return driver.copy_2d(&copy, stream);
    }
    int result = 0;
    for (size_t row = 0; row < rows && result == 0; row++)
        result = driver.copy(to + row * to_pitch, from + row * from_pitch, bytes, stream);
    return result;
}

nmm_status gpu_copy(nmm_context *context, void *to, size_t to_pitch, const void *from,
                    size_t from_pitch, size_t bytes, size_t rows, void *stream) {
    RETURN_FROM_GPU(enter_gpu_for_setup,
                    copy_rows(to, to_pitch, from, from_pitch, bytes, rows, stream), "copying");
}

nmm_status gpu_fill(nmm_context *context, void *to, uint8_t byte, size_t bytes, void *stream) {
    RETURN_FROM_GPU(enter_gpu, driver.fill(to, byte, bytes, stream), "filling GPU memory");
}

nmm_status gpu_synchronize(nmm_context *context, void *stream) {
    RETURN_FROM_GPU(enter_gpu_for_setup, driver.synchronize(stream), "the GPU's work");
}
