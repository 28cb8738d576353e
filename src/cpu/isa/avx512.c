#define KERNEL_SET avx512_kernels
#include "cpu/kernels/all.h"
