/* TASK_CHOOSE_SCALES: an item is one group, whose octets the lanes of a team share out. */
#ifndef NMM_PORTABLE_CHOOSE_SCALES_H
#define NMM_PORTABLE_CHOOSE_SCALES_H

#include "portable/codes.h"
#include "portable/sparse.h"
#include "portable/team.h"
#include "portable/weight_job.h"

/* The search shrinks the range in sixteenths, then steps around the best in eightieths. */
#define COARSE_TRIALS 12
#define FINE_TRIALS 8

/* A group's place in the job's dense rows, and how far its weights reach on either side of 0. */
typedef struct group_span {
    int64_t row, rows_end, col, cols_end;
    float below, above;
} group_span;

#define EACH_OCTET(r, c, span, job, lane)                                                          \
    for (int64_t(r) = (span)->row; (r) < (span)->rows_end; (r)++)                                  \
        for (int64_t(c) = (span)->col + 8 * (int64_t)(lane); (c) < (span)->cols_end;               \
             (c) += 8 * (int64_t)(job)->team)

/* As signed integers, bits order the positive floats; as unsigned ones, the negative floats. A NaN
 * comes out on top of one or the other. */
PORTABLE void measure_span(const weight_job *job, group_span *span, int lane) {
    int32_t above = 0;
    uint32_t below = 0x80000000U;
    EACH_OCTET(row, col, span, job, lane) {
        float weights[8];
        load_weights(job, row, col, weights);
        EACH(i, 8) {
            uint32_t bits = float_bits(weights[i]);
            above = (int32_t)bits > above ? (int32_t)bits : above;
            below = max_u32(bits, below);
        }
    }
    span->below = -bits_float(team_max(below, job->team));
    span->above = bits_float(team_max((uint32_t)above, job->team));
}

/* Among the smallest subnormals it rounds up, since rounding down would clip much of the range. */
PORTABLE float round_scale(float scale, int dtype) {
    float nearest = round_to_dtype(scale, dtype), step = least_in_dtype(dtype);
    return nearest < scale && nearest < 64 * step ? nearest + step : nearest;
}

/* The outermost code, of magnitude `reach`, may lie beyond the weights, but not beyond their dtype.
 */
PORTABLE float without_overflow(const weight_job *job, float scale, float reach) {
    if (!is_finite(scale) || is_finite(round_to_dtype(reach * scale, job->restored_dtype)))
        return scale;
    float most = largest_in_dtype(job->restored_dtype) / reach * (1 - 0x1p-8F);
    return round_to_dtype(most, job->layout.scale_dtype);
}

/* The power of two that brings the range from 3.5 to under 7: its nearest e2m1 is 4 or 6. */
PORTABLE float e8m0_scale(const weight_job *job, float range) {
    if (!is_finite(range)) return range;
    int code = (int)((float_bits(range) + (1U << 21)) >> 23) - 2;
    int most = float_to_e8m0(largest_in_dtype(job->restored_dtype) / E2M1_MAX);
    return e8m0_to_float((uint32_t)larger(smaller(code, most), 0));
}

/* It rounds up among the subnormals, as round_scale() does. */
PORTABLE float e4m3_scale(float scale) {
    float nearest = e4m3_to_float(float_to_e4m3(scale));
    return nearest < scale && nearest < 0x1p-6F ? nearest + 0x1p-9F : nearest;
}

/* The scale and zero that cover `fraction` of the span's range. */
PORTABLE group_scale scale_for(const weight_job *job, const group_span *span, float fraction) {
    const layout *l = &job->layout;
    float below = span->below * fraction, above = span->above * fraction;
    float top_code = (float)((1 << l->bits) - 1);
    float range = l->has_zeros ? above + below
                               : bits_float(max_u32(magnitude_bits(above), magnitude_bits(below)));
    if (l->is_e2m1 && has_byte_scales(l)) {
        float ratio = ratio_to(plain_row_scale(job, job->first_row + span->row), range / E2M1_MAX);
        group_scale g = {l->scale_dtype == DTYPE_E8M0 ? e8m0_scale(job, range) : e4m3_scale(ratio),
                         0};
        return g;
    }
    float limit = l->has_zeros                  ? top_code
                  : l->values == VALUES_UNIFORM ? top_code / 2
                  : l->values == VALUES_E4M3    ? E4M3_MAX
                                                : job->table_magnitude;
    group_scale g = {round_scale(range / limit, l->scale_dtype), implied_zero(l)};
    if (l->has_zeros) g.zero = round_clamped(g.scale > 0 ? below / g.scale : 0.0F, 0, top_code);
    float reach =
        l->values == VALUES_UNIFORM ? greater((float)g.zero, top_code - (float)g.zero) : limit;
    g.scale = without_overflow(job, g.scale, reach);
    return g;
}

/* The weighted squared error, relative to the largest weight, in units of 2^-38. */
PORTABLE uint64_t span_error(const weight_job *job, const group_span *span, group_scale g,
                             int lane) {
    const layout *l = &job->layout;
    float relative = 1.0F / greater(greater(span->below, span->above), 1e-30F);
    uint64_t total = 0;
    g.scale *= plain_row_scale(job, job->first_row + span->row);
    EACH_OCTET(row, col, span, job, lane) {
        float weights[8], decoded[8], sum = 0;
        int codes[8];
        load_weights(job, row, col, weights);
        encode_octet(job, g, col, weights, codes);
        decode_octet(l, job->table, g, codes, decoded);
        EACH(i, 8) {
            float error = (decoded[i] - weights[i]) * relative;
            if (col + i < l->k)
                sum += error * error * (job->importance ? job->importance[col + i] : 1.0F);
        }
        total += (uint64_t)(int64_t)(lesser(sum, 16.0F) * 274877906944.0F);
    }
    return team_sum(total, job->team);
}

PORTABLE group_scale search_scale(const weight_job *job, const group_span *span, int lane) {
    int best = 80, centre = 80; /* in eightieths of the range */
    uint64_t least = ~(uint64_t)0;
    for (int trial = 0; trial < COARSE_TRIALS + FINE_TRIALS; trial++) {
        int fine = trial - COARSE_TRIALS;
        if (fine == 0) centre = best;
        int eightieths = fine < 0 ? 80 - 5 * trial : centre + (fine < 4 ? fine - 4 : fine - 3);
        uint64_t error = span_error(job, span, scale_for(job, span, (float)eightieths / 80), lane);
        if (error < least) least = error, best = eightieths;
    }
    return scale_for(job, span, (float)best / 80);
}

PORTABLE void choose_scale(const weight_job *job, int64_t item, int lane) {
    const layout *l = &job->layout;
    int64_t band = item / l->groups, group = item - band * l->groups;
    int64_t row = band * l->scale_rows, col = group * l->group;
    group_span span = {row, smaller(row + l->scale_rows, job->rows),
                       col, l->group ? smaller(col + l->group, l->k) : l->k,
                       0,   0};
    measure_span(job, &span, lane);
    group_scale g = job->search ? search_scale(job, &span, lane) : scale_for(job, &span, 1.0F);
    if (lane != 0) return;
    band += scale_row(l, job->first_row);
    store_scale(job->scales.data, l->scale_dtype, view_index(&job->scales, band, group), g.scale);
    if (l->has_zeros) *view_address(&job->zeros, band, group) = (uint8_t)g.zero;
}

#endif
