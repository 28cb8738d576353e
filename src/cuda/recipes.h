/* A recipe is the text that selects one kernel: its constants, and the file to include. */
#ifndef NMM_CUDA_RECIPES_H
#define NMM_CUDA_RECIPES_H

#include "cuda/compiler.h"
#include "cuda/configs.h"

#define WEIGHT_JOB_THREADS 128

/* What is fixed when the activation pass is compiled. */
typedef struct rows_kind {
    int from_dtype, to_dtype, x_codes, code_form, hadamard;
    bool gathers, scatters, scales_first, scales_last, block_scales, by_expert;
} rows_kind;

void product_recipe(const target *t, const problem *whole, const geometry *g,
                    char recipe[RECIPE_BYTES]);
void rows_recipe(const target *t, const rows_kind *kind, char recipe[RECIPE_BYTES]);
void weight_job_recipe(const target *t, const weight_job *job, char recipe[RECIPE_BYTES]);
void gate_recipe(const target *t, const problem *p, char recipe[RECIPE_BYTES]);
void moe_recipe(const target *t, const moe_job *job, char recipe[RECIPE_BYTES]);

#endif
