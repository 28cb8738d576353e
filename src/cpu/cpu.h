/* What the files of the CPU back end share. */
#ifndef NMM_CPU_CPU_H
#define NMM_CPU_CPU_H

#include "core/backend.h"

/* One product, as the kernels see it. */
typedef struct product {
    const layout *layout;
    const operands *operands;
    view x, x_scales; /* gathered, rotated and quantized */
} product;

/* The kernels, as compiled for one instruction set. */
typedef struct kernel_set {
    void (*run_row)(const rows_job *job, int64_t row);
    void (*run_weight_items)(const weight_job *job, int64_t first, int64_t end);
    void (*multiply)(const product *p, int64_t first_m, int64_t first_n);
} kernel_set;

#define TILE_M 16

extern const kernel_set generic_kernels, avx2_kernels, avx512_kernels, neon_kernels;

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

void cpu_list_configs(nmm_context *context, const problem *p, config_list *list);
int cpu_default_config(nmm_context *context, const problem *p, const config_list *list);
nmm_status cpu_compile(nmm_context *context, const problem *p, const config *c, kernel **made);
size_t cpu_workspace_bytes(const kernel *k, int64_t m);
nmm_status cpu_launch(nmm_context *context, const kernel *k, const operands *o);

#endif
