#define KERNEL_SET generic_kernels
#include "cpu/kernels/all.h"
