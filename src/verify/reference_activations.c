#include <math.h>

#include "verify/reference.h"

/* Sylvester's construction: H(2n) = [[H(n), H(n)], [H(n), -H(n)]]. */
static void transform(float *values, int size) { // NOLINT(misc-no-recursion)
    int half = size / 2;
    if (!half) return;
    transform(values, half);
    transform(values + half, half);
    for (int i = 0; i < half; i++) {
        float upper = values[i], lower = values[half + i];
        values[i] = upper + lower;
        values[half + i] = upper - lower;
    }
}

void ref_rotate(float *values, int64_t count, int size) {
    if (!size) return;
    for (int64_t start = 0; start < count; start += size) transform(values + start, size);
    float norm = 1 / sqrtf((float)size);
    for (int64_t i = 0; i < count; i++) values[i] *= norm;
}

void ref_change_basis(const ref_weight *w, ref_side side, const nmm_array *from, int64_t row,
                      float *values) {
    const int32_t *perm = w->plain.perm.data;
    for (int64_t col = 0; col < w->format.k; col++)
        values[col] = get_element(from, row, perm ? perm[col] : col);
    for (int64_t col = 0; col < w->format.k && w->format.has_smoothing; col++) {
        float factor = get_element(&w->plain.smoothing, 0, col);
        values[col] *= side == ROW_OF_X ? factor : 1 / factor;
    }
    ref_rotate(values, w->format.k, w->format.hadamard);
}

static float quantize_span(const ref_weight *w, float *values, int64_t count) {
    float top = w->x_codes == NMM_E4M3 ? 448 : w->x_codes == NMM_I8 ? 127.5F : 7.5F, largest = 0;
    bool finite = true;
    for (int64_t i = 0; i < count; i++) {
        finite = finite && isfinite(values[i]);
        largest = fmaxf(largest, fabsf(values[i]));
    }
    float scale = w->format.has_x_scale ? get_element(&w->plain.x_scale, 0, 0) : largest / top;
    for (int64_t i = 0; i < count; i++) {
        if (!finite || scale == 0) values[i] = 0;
        else if (w->x_codes == NMM_E4M3) values[i] = nearest_in(NMM_E4M3, values[i] / scale);
        else values[i] = fminf(fmaxf(rintf(values[i] / scale), -top - 0.5F), top - 0.5F);
    }
    return finite ? scale : NAN;
}

void ref_quantize_activations(const ref_weight *w, float *values, float *scales) {
    int64_t k = w->format.k, span = w->x_scale_span;
    for (int64_t start = 0; start < k; start += span)
        scales[start / span] =
            quantize_span(w, values + start, k - start < span ? k - start : span);
}
