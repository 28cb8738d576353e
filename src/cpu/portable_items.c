/* The code that the GPU runs for weight jobs, compiled for any CPU. */
#include "cpu/kernel_set.h"
#include "portable/weight_items.h"

void run_portable_items(const weight_job *job, int64_t first, int64_t end) {
    weight_job alone = *job;
    alone.team = 1;
    for (int64_t item = first; item < end; item++) run_weight_item(&alone, item, 0);
}
