/* Handles, memory and pools. */
#include <pthread.h>
#include <sys/mman.h>

#include "internal.h"

#define HEADER_BYTES 256

static pthread_mutex_t objects_lock = PTHREAD_MUTEX_INITIALIZER;
static object *objects;

/* Mapped, so that untouched gigabytes cost nothing. */
int new_object(size_t bytes, object **made) {
    PASS_ON(unsafe_call());
    if (stand_in_fails_now()) return ERROR_OUT_OF_MEMORY;
    object *o = mmap(NULL, HEADER_BYTES + bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (o == MAP_FAILED) return ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&objects_lock);
    *o = (object){objects, current_gpu(), bytes, 48 << 10};
    objects = *made = o;
    pthread_mutex_unlock(&objects_lock);
    stand_in.held++;
    return 0;
}

int delete_object(object *o) {
    PASS_ON(unsafe_call());
    REQUIRE(o->device == current_gpu());
    pthread_mutex_lock(&objects_lock);
    object **link = &objects;
    while (*link != o) link = &(*link)->next;
    *link = o->next;
    pthread_mutex_unlock(&objects_lock);
    stand_in.held--;
    return munmap(o, HEADER_BYTES + o->bytes);
}

int cuMemAlloc_v2(void **data, size_t bytes) {
    object *o;
    REQUIRE(bytes > 0);
    PASS_ON(new_object(bytes, &o));
    *data = (char *)o + HEADER_BYTES;
    return 0;
}

int cuMemFree_v2(void *data) { return delete_object((object *)((char *)data - HEADER_BYTES)); }
int cuMemFreeAsync(void *data, void *stream) {
    (void)stream;
    return cuMemFree_v2(data);
}
int cuMemPoolDestroy(void *pool) { return delete_object(pool); }

int cuMemPoolCreate(void **pool, const pool_properties *properties) {
    REQUIRE(!stand_in.lacks_pools && properties->device == current_gpu());
    return new_object(0, (object **)pool);
}

int cuMemPoolSetAttribute(void *pool, int which, void *value) {
    REQUIRE(pool && which == POOL_KEPT_BYTES && value);
    return 0;
}

int cuMemAllocFromPoolAsync(void **data, size_t bytes, void *pool, void *stream) {
    REQUIRE(((object *)pool)->device == current_gpu());
    (void)stream;
    return cuMemAlloc_v2(data, bytes);
}

// NOLINTNEXTLINE(readability-non-const-parameter): as cuda.h declares it
int cuPointerGetAttributes(unsigned count, int *which, void **values, const void *data) {
    PASS_ON(started());
    pthread_mutex_lock(&objects_lock);
    const object *o = objects;
    while (o && (uintptr_t)data - (uintptr_t)o - HEADER_BYTES >= o->bytes) o = o->next;
    for (unsigned i = 0; i < count && o; i++) {
        if (which[i] == POINTER_MEMORY_TYPE) *(int *)values[i] = MEMORY_DEVICE;
        if (which[i] == POINTER_DEVICE) *(int *)values[i] = o->device;
    }
    pthread_mutex_unlock(&objects_lock);
    return 0;
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream) {
    REQUIRE(current_gpu() >= 0);
    memmove(to, from, bytes);
    (void)stream;
    return 0;
}

int cuMemcpy2DAsync_v2(const copy_2d *c, void *stream) {
    REQUIRE(c->from.pitch >= c->bytes && c->to.pitch >= c->bytes);
    REQUIRE(c->from.pitch <= INT32_MAX && c->to.pitch <= INT32_MAX);
    for (size_t row = 0; row < c->rows; row++)
        PASS_ON(cuMemcpyAsync((char *)c->to.device + row * c->to.pitch,
                              (const char *)c->from.device + row * c->from.pitch, c->bytes,
                              stream));
    return 0;
}

int cuMemsetD8Async(void *to, unsigned char byte, size_t bytes, void *stream) {
    REQUIRE(current_gpu() >= 0);
    memset(to, byte, bytes);
    (void)stream;
    return 0;
}
