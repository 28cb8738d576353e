/* Finding NVIDIA's libraries at run time, so that one binary runs with or without them. */
#ifndef NMM_CUDA_LIBRARIES_H
#define NMM_CUDA_LIBRARIES_H

#include <stdbool.h>

#include "nibblemm.h"

/* dlopen that also searches the toolkit's folders and pip's. NULL if the library is nowhere. */
void *open_cuda_library(const char *soname);

/* Stores a function's address at `pointer`; false if the library lacks it. */
bool find_function(void *library, const char *name, void *pointer);

/* NVRTC's version and path, or a failure that says how to get it. */
nmm_status nvrtc_describe(char *description, size_t bytes);

#endif
