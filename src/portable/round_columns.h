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

/* Of pruning the quad from column `first` on to `places`, if the kept weights were not rounded. */
PORTABLE float pruning_loss(const weight_job *job, int64_t row, int64_t first, uint32_t places) {
    int count = (int)smaller(QUAD, job->dense.cols - first);
    float targets[QUAD], size = 0, loss = 0;
    EACH(i, QUAD) {
        targets[i] = i < count ? view_float(&job->dense, row, first + i) : 0;
        size = greater(fabsf(targets[i]), size);
    }
    EACH(i, QUAD) {
        if (i >= count) break;
        float value = is_kept(places, i) ? targets[i] : 0,
              lost = ratio_to(size, targets[i] - value);
        loss += lost * lost * view_float(&job->feedback, first + i, first + i);
        float error = view_float(&job->errors, row, first + i) - value;
        EACH(later, QUAD)
            if (later > i && later < count)
                targets[later] += error * view_float(&job->feedback, first + i, first + later);
    }
    return loss;
}

/* Tries all six ways, so the columns of a quad make up for one another too. */
PORTABLE uint32_t best_places(const weight_job *job, int64_t row, int64_t first, int64_t col) {
    uint32_t best =
        *chunk_places(&job->layout, job->packed, row, col) >> col % CHUNK_COLS / QUAD * 4;
    float least = pruning_loss(job, row, first, best);
    for (uint32_t second = 1; second < QUAD; second++)
        for (uint32_t places = second << 2; places < (second << 2) + second; places++) {
            float loss = pruning_loss(job, row, first, places);
            if (loss < least) least = loss, best = places;
        }
    return best;
}

PORTABLE void round_row(const weight_job *job, int64_t row, int lane) {
    const layout *l = &job->layout;
    float row_scale = has_two_scales(l) ? *packed_row_scale(job, row) : 1.0F;
    int at_once = l->values == VALUES_PAIRS ? 2 : 1;
    uint32_t places = 0;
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
        if (l->is_sparse && first % QUAD == 0) places = best_places(job, row, first, col);
        if (l->is_sparse && !is_kept(places, (int)(first % QUAD))) targets[0] = 0;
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
