/* Comparing what a device wrote with what was expected. */
#include <inttypes.h>
#include <math.h>

#include "verify/expectation.h"

void observe_row(const expectation *e, int64_t index, const nmm_array *y, int64_t row) {
    for (int64_t j = 0; j < e->col_count; j++)
        e->observed[index * e->col_count + j] = get_element(y, row, e->cols[j]);
}

static bool same_value(double a, double b) { return a == b || (isnan(a) && isnan(b)); }

nmm_status judge(const expectation *e) {
    spread wrong = {0};
    double squares = 0;
    int64_t outputs = e->row_count * e->col_count;
    for (int64_t at = 0; at < outputs; at++) {
        double got = e->observed[at], expected = e->value[at];
        double error = same_value(got, expected) ? 0 : fabs(got - expected);
        if (isinf(got) && isfinite(expected) && e->overflow)
            error = fmax(0, e->overflow - (got < 0 ? -expected : expected));
        bool wrong_zero = e->same_bits && got == 0 && !signbit(got) != !signbit(expected);
        if (error <= e->tolerance[at] && !wrong_zero) squares += error * error;
        else
            spread_add(&wrong, e->rows[at / e->col_count], e->cols[at % e->col_count], got,
                       expected);
    }
    TRY(spread_verdict(&wrong, "y", outputs));
    if (sqrt(squares) > e->norm_tolerance)
        return WRONG("each element of y is within its bound, but the norm of the errors is %.3g "
                     "times its limit",
                     sqrt(squares) / e->norm_tolerance);
    return NMM_OK;
}

void spread_add(spread *s, int64_t row, int64_t col, double got, double expected) {
    if (!s->count) *s = (spread){0, row, col, row, col, col, got, expected};
    s->count++;
    s->last_row = row;
    if (col < s->least_col) s->least_col = col;
    if (col > s->last_col) s->last_col = col;
}

nmm_status spread_verdict(const spread *s, const char *what, int64_t checked) {
    if (!s->count) return NMM_OK;
    return WRONG("%s[%" PRId64 ",%" PRId64 "] is %.9g, not %.9g; %" PRId64 " of %" PRId64
                 " checked are wrong, in rows %" PRId64 "..%" PRId64 " and columns %" PRId64
                 "..%" PRId64,
                 what, s->first_row, s->first_col, s->first_got, s->first_expected, s->count,
                 checked, s->first_row, s->last_row, s->least_col, s->last_col);
}

nmm_status expect_equal(const char *what, const nmm_array *got, const nmm_array *expected) {
    spread wrong = {0};
    for (int64_t row = 0; row < expected->rows; row++) {
        for (int64_t col = 0; col < expected->cols; col++) {
            float a = get_element(got, row, col), b = get_element(expected, row, col);
            if (!same_value(a, b)) spread_add(&wrong, row, col, a, b);
        }
    }
    return spread_verdict(&wrong, what, expected->rows * expected->cols);
}
