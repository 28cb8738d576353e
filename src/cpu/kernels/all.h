/* Every kernel, gathered into the table that KERNEL_SET names. */
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"
#include "portable/weight_items.h"

static void run_weight_items(const weight_job *job, int64_t first, int64_t end) {
    for (int64_t item = first; item < end; item++) run_weight_item(job, item, 0);
}

const kernel_set KERNEL_SET = {run_row, run_weight_items, multiply};
