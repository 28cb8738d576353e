/* What the files of the CPU back end share. */
#ifndef NMM_CPU_CPU_H
#define NMM_CPU_CPU_H

#include "core/parallel.h"
#include "cpu/kernel_set.h"

typedef struct instruction_set {
    const char *name;
    bool (*supported)(void);
    const kernel_set *kernels;
} instruction_set;

/* The set called `name`, or the best that this CPU has if `name` is NULL. */
nmm_status find_instruction_set(const char *name, const instruction_set **found);
const kernel_set *kernels_of(const nmm_context *context);

void cpu_describe(nmm_context *context, nmm_device_info *info);
nmm_status cpu_run_rows_job(nmm_context *context, const rows_job *job, void *stream);
nmm_status cpu_run_weight_job(nmm_context *context, const weight_job *job, void *stream);
/* An item is a row of `output`. */
nmm_status cpu_run_on_rows(nmm_context *context, const view *output, parallel_item run,
                           void *argument);
nmm_status cpu_run_moe_step(nmm_context *context, const moe_job *job, moe_step step, void *stream);

/* config.variant */
enum { VARIANT_STREAM, VARIANT_PANELS };

void cpu_list_configs(nmm_context *context, const problem *p, config_list *list);
int cpu_default_config(nmm_context *context, const problem *p, const config_list *list);
nmm_status cpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made);
size_t cpu_workspace_bytes(const kernel *k, int64_t m);
nmm_status cpu_launch(nmm_context *context, const kernel *k, const operands *o);

#endif
