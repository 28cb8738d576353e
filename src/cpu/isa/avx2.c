#define KERNEL_SET avx2_kernels
#include "cpu/kernels/all.h"
