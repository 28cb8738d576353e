/* The GPU's configs. None of this needs a GPU. */
#ifndef NMM_CUDA_CONFIGS_H
#define NMM_CUDA_CONFIGS_H

#include "cuda/geometry.h"

void list_target_configs(const target *t, const problem *p, config_list *list);
/* For a config from that list. */
geometry config_geometry(const target *t, const problem *p, const config *c);
/* The index of the config that a model of the card expects to be fastest. */
int cheapest_config(const target *t, const problem *p, const config_list *list);

#endif
