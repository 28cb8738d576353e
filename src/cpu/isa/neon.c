#define KERNEL_SET neon_kernels
#include "cpu/kernels/all.h"
