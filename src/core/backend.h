/* What a device must offer. Everything outside src/cpu and src/cuda knows only this table. */
#ifndef NMM_CORE_BACKEND_H
#define NMM_CORE_BACKEND_H

#include "core/operands.h"
#include "portable/activations.h"
#include "portable/moe.h"
#include "portable/weight_job.h"

/* One way to run a problem. */
typedef struct config {
    char name[NMM_NAME_BYTES];
    int tile_m, tile_n, tile_k; /* the edges at which its behaviour changes */
    int split_k;                /* parts of K that are summed apart; 1 for none */
    bool suits_m;               /* worth timing at the problem's M */
    int variant;                /* the back end's own; it differs if two shapes get other kernels */
} config;

#define MAX_CONFIGS 256

typedef struct config_list {
    int count;
    config items[MAX_CONFIGS];
} config_list;

/* Room for a recipe: the text that defines a kernel's constants and includes its file. */
#define RECIPE_BYTES 8192

/* A config that is ready to launch: one block from malloc, which the caller frees. */
typedef struct kernel kernel;

/* Queues one run of something to be timed, in batch `index`. */
typedef nmm_status (*timed_run)(void *argument, int index, void *stream);

/* Runs that are timed together. */
typedef struct timed_batch {
    int runs;
    bool replays; /* it has the runs of the batch before, which a back end may have recorded */
    double microseconds; /* of one of them */
} timed_batch;

typedef struct backend {
    const char *name;   /* a device's name, before any ":N" */
    const char *digest; /* of all that shapes its kernels, on which every measurement depends */
    bool compiles;      /* `compile` runs a compiler, and so is worth a thread */
    /* Sets context->state. `index` is -1 for the current device; `arch` may be NULL. */
    nmm_status (*open)(nmm_context *context, int index, const char *arch);
    void (*close)(nmm_context *context);
    void (*describe)(nmm_context *context, nmm_device_info *info);
    /* For a report: the device's own architecture, and its driver. NULL if there is no driver. */
    void (*describe_driver)(nmm_context *context, char *description, size_t bytes);

    /* For the command, with no context. They are NULL unless the back end compiles. */
    int (*count_devices)(void);
    /* Its version and path, or a failure that says how to get it. */
    nmm_status (*describe_compiler)(char *description, size_t bytes);
    /* dlopen, in the places where the device's maker puts its libraries. */
    void *(*open_library)(const char *soname);
    /* A back end that compiles the same kernels, and needs no device. */
    const struct backend *(*offline)(void);

    /* Every config that gives the right result for the problem, whatever M is. */
    void (*list_configs)(nmm_context *context, const problem *p, config_list *list);
    /* The index in that list of the config to use when nothing was measured. */
    int (*default_config)(nmm_context *context, const problem *p, const config_list *list);
    /* May run on several threads at once. */
    nmm_status (*compile)(nmm_context *context, const problem *p, const config *c, kernel **made);
    /* The text that `compile` gives the compiler. NULL unless the back end compiles. */
    void (*write_recipe)(nmm_context *context, const problem *p, const config *c,
                         char recipe[RECIPE_BYTES]);
    /* Enough for any M up to `m`. */
    size_t (*workspace_bytes)(const kernel *k, int64_t m);
    nmm_status (*launch)(nmm_context *context, const kernel *k, const operands *o);
    /* Times each batch once, back to back, after the default stream's work. `run` gets the batch's
     * index. */
    nmm_status (*time_batches)(nmm_context *context, timed_run run, void *argument,
                               timed_batch *batches, int count);
    /* Whether work on the stream would be recorded, and not run. NULL if that never happens. */
    bool (*is_capturing)(nmm_context *context, void *stream);

    nmm_status (*run_rows_job)(nmm_context *context, const rows_job *job, void *stream);
    nmm_status (*run_weight_job)(nmm_context *context, const weight_job *job, void *stream);
    nmm_status (*run_moe_step)(nmm_context *context, const moe_job *job, moe_step step,
                               void *stream);

    /* Refuses, by `name`, memory that the device cannot reach. */
    nmm_status (*check_memory)(nmm_context *context, const char *name, const void *data);
    nmm_status (*allocate)(nmm_context *context, size_t bytes, void **data);
    nmm_status (*release)(nmm_context *context, void *data);
    /* Short-lived memory, taken and returned in stream order. */
    nmm_status (*borrow)(nmm_context *context, size_t bytes, void *stream, void **data);
    void (*give_back)(nmm_context *context, void *data, void *stream);
    /* Copies `rows` runs of `bytes`, in any direction, in stream order. Pitches are in bytes. */
    nmm_status (*copy)(nmm_context *context, void *to, size_t to_pitch, const void *from,
                       size_t from_pitch, size_t bytes, size_t rows, void *stream);
    nmm_status (*fill)(nmm_context *context, void *to, uint8_t byte, size_t bytes, void *stream);
    nmm_status (*synchronize)(nmm_context *context, void *stream);
} backend;

extern const backend cpu_backend, cuda_backend;

#endif
