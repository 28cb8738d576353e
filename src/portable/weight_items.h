/* Runs one item of a weight job. A back end only has to call this for every item and lane. */
#ifndef NMM_PORTABLE_WEIGHT_ITEMS_H
#define NMM_PORTABLE_WEIGHT_ITEMS_H

#include "portable/choose_scales.h"
#include "portable/round_columns.h"

PORTABLE bool in_range(bit_range r, uint32_t bits) {
    return (bits & r.mask) - r.least <= r.most - r.least;
}

/* Bit i is set if element i of the octet is faulty. Zeros, such as those past the row, never are.
 */
PORTABLE int faults_in_octet(const weight_job *job, int64_t row, int64_t col) {
    const view *v = &job->dense;
    int faults = 0;
    if (dtype_is_float(v->dtype)) {
        float values[8];
        load_octet(v, row, col, values);
        EACH(i, 8) faults |= in_range(job->faulty, float_bits(values[i])) << i;
    } else {
        for (int i = 0; i < 8 && col + i < v->cols; i++)
            faults |= in_range(job->faulty, view_byte(v, row, col + i)) << i;
    }
    return faults;
}

PORTABLE void find_fault(const weight_job *job, int64_t item, int lane) {
    int64_t cols = job->dense.cols, spans = ceil_div(cols, FAULT_SPAN), row = item / spans;
    int64_t first = (item - row * spans) * FAULT_SPAN, end = smaller(first + FAULT_SPAN, cols);
    for (int64_t col = first + 8 * (int64_t)lane; col < end; col += 8 * (int64_t)job->team) {
        int faults = faults_in_octet(job, row, col);
        if (!faults) continue;
        for (; !(faults & 1); faults >>= 1) col++;
        lower_atomically(job->fault, (uint64_t)(row * cols + col));
        return;
    }
}

PORTABLE void run_weight_task(const weight_job *job, int task, int64_t item, int lane) {
    if (task == TASK_FIND_FAULT) find_fault(job, item, lane);
    else if (task == TASK_CHOOSE_SCALES) choose_scale(job, item, lane);
    else if (task == TASK_PACK) pack_row_of_block(job, item);
    else if (task == TASK_UNPACK) unpack_chunk(job, item);
    else if (task == TASK_ROUND_COLUMNS) round_row(job, item, lane);
    else if (task == TASK_FIND_CROWDED_QUAD) find_crowded_quad(job, item);
    else dequantize_chunk(job, item);
}

PORTABLE void run_weight_item(const weight_job *job, int64_t item, int lane) {
    run_weight_task(job, (int)job->task, item, lane);
}

#endif
