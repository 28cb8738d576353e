/* The CPU's entry in the table of back ends, with its memory and its clock. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "core/context.h"
#include "cpu/cpu.h"

#define ALLOCATION_ALIGNMENT 64

extern const char cpu_digest[]; /* the build writes it */

static nmm_status cpu_open(nmm_context *context, int index, const char *arch) {
    if (index > 0) return FAIL(NMM_UNAVAILABLE, "there is no cpu:%d; use \"cpu\"", index);
    const instruction_set *set = NULL;
    TRY(find_instruction_set(arch && *arch ? arch : NULL, &set));
    context->state = (void *)set;
    return NMM_OK;
}

static void cpu_close(nmm_context *context) { context->state = NULL; }

static nmm_status cpu_time_batches(nmm_context *context, timed_run run, void *argument,
                                   timed_batch *batches, int count) {
    (void)context;
    for (int index = 0; index < count; index++) {
        double start = seconds_now();
        for (int i = 0; i < batches[index].runs; i++) TRY(run(argument, index, NULL));
        batches[index].microseconds = 1e6 * (seconds_now() - start) / batches[index].runs;
    }
    return NMM_OK;
}

static nmm_status cpu_check_memory(nmm_context *context, const char *name, const void *data) {
    (void)context, (void)name, (void)data;
    return NMM_OK;
}

static nmm_status cpu_allocate(nmm_context *context, size_t bytes, void **data) {
    (void)context;
    if (posix_memalign(data, ALLOCATION_ALIGNMENT, bytes ? bytes : 1) == 0) return NMM_OK;
    return FAIL(NMM_OUT_OF_MEMORY, "out of host memory for %zu bytes", bytes);
}

static nmm_status cpu_release(nmm_context *context, void *data) {
    (void)context;
    free(data);
    return NMM_OK;
}

static nmm_status cpu_borrow(nmm_context *context, size_t bytes, void *stream, void **data) {
    (void)stream;
    return cpu_allocate(context, bytes, data);
}

static void cpu_give_back(nmm_context *context, void *data, void *stream) {
    (void)stream;
    cpu_release(context, data);
}

static nmm_status cpu_copy(nmm_context *context, void *to, size_t to_pitch, const void *from,
                           size_t from_pitch, size_t bytes, size_t rows, void *stream) {
    (void)context, (void)stream;
    for (size_t row = 0; row < rows && bytes; row++)
        memmove((uint8_t *)to + row * to_pitch, (const uint8_t *)from + row * from_pitch, bytes);
    return NMM_OK;
}

static nmm_status cpu_fill(nmm_context *context, void *to, uint8_t byte, size_t bytes,
                           void *stream) {
    (void)context, (void)stream;
    if (bytes) memset(to, byte, bytes);
    return NMM_OK;
}

static nmm_status cpu_synchronize(nmm_context *context, void *stream) {
    (void)context, (void)stream;
    return NMM_OK;
}

const backend cpu_backend = {
    .name = "cpu",
    .digest = cpu_digest,
    .open = cpu_open,
    .close = cpu_close,
    .describe = cpu_describe,
    .list_configs = cpu_list_configs,
    .default_config = cpu_default_config,
    .compile = cpu_compile,
    .workspace_bytes = cpu_workspace_bytes,
    .launch = cpu_launch,
    .time_batches = cpu_time_batches,
    .run_rows_job = cpu_run_rows_job,
    .run_weight_job = cpu_run_weight_job,
    .run_moe_step = cpu_run_moe_step,
    .check_memory = cpu_check_memory,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .borrow = cpu_borrow,
    .give_back = cpu_give_back,
    .copy = cpu_copy,
    .fill = cpu_fill,
    .synchronize = cpu_synchronize,
};
