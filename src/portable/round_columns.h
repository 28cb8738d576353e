/* TASK_ROUND_COLUMNS: an item is one row. Each lane of its team rounds every weight, and they share
 * out the later targets that its error moves. */
#ifndef NMM_PORTABLE_ROUND_COLUMNS_H
#define NMM_PORTABLE_ROUND_COLUMNS_H

#include "portable/pack_items.h"

PORTABLE void feed_back(const weight_job *job, int64_t row, int64_t from, float error, int lane) {
    float *__restrict targets = (float *)view_address(&job->dense, row, 0);
    const float *__restrict shares = (const float *)view_address(&job->feedback, from, 0);
    int64_t count = job->dense.cols;
    if (job->team == 1) /* which a CPU vectorizes */
        for (int64_t to = from + 1; to < count; to++) targets[to] += error * shares[to];
    else
        for (int64_t to = from + 1 + lane; to < count; to += job->team)
            targets[to] += error * shares[to];
}

PORTABLE void round_row(const weight_job *job, int64_t row, int lane) {
    const layout *l = &job->layout;
    float row_scale = has_two_scales(l) ? *packed_row_scale(job, row) : 1.0F;
    int at_once = l->values == VALUES_PAIRS ? 2 : 1;
    for (int64_t first = 0; first < job->dense.cols; first += at_once) {
        int64_t col = smaller(larger(job->columns[first], 0), l->k - 1);
        int count = (int)smaller(at_once, job->dense.cols - first), codes[8];
        float targets[8] = {0}, values[8], errors[2] = {0};
        group_scale stored = packed_scale(l, job->packed, row, col), whole = stored;
        whole.scale *= row_scale;
        /* A quantizer's scales are positive, but a checkpoint's need not be. */
        float sign = whole.scale < 0 ? -1.0F : 1.0F;
        whole.scale *= sign;
        EACH(i, 2)
            if (i < count) targets[i] = sign * view_float(&job->dense, row, first + i);
        encode_octet(job, whole, col, targets, codes);
        decode_octet(l, job->table, stored, codes, values);
        EACH(i, 2)
            if (i < count)
                errors[i] = view_float(&job->errors, row, first + i) - values[i] * row_scale;
        team_sync(job->team);
        EACH(i, 2) {
            if (i >= count) break;
            if (lane == 0) {
                *view_address(&job->codes, row, first + i) = (uint8_t)codes[i];
                *(float *)view_address(&job->errors, row, first + i) = errors[i];
            }
            feed_back(job, row, first + i, errors[i], lane);
            team_sync(job->team);
        }
    }
}

#endif
