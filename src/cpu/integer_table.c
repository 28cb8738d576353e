/* A table's values as small integers, which dot products can take. */
#include "cpu/kernel_set.h"

static bool are_multiples(const float *values, int count, double unit) {
    for (int i = 0; i < count; i++)
        if (values[i] / unit != rint(values[i] / unit)) return false;
    return true;
}

integer_table round_table(const float *values, int count, int reach) {
    float largest = 0;
    for (int i = 0; i < count; i++) largest = greater(fabsf(values[i]), largest);
    /* Under a power of two, e2m1 and other tables of small integers lose nothing. */
    int exponent = 0;
    (void)frexp(largest / (reach + 0.5), &exponent);
    double unit = ldexp(1, exponent);
    if (!are_multiples(values, count, unit)) unit = (double)largest / reach;
    integer_table table = {.unit = (float)unit};
    for (int i = 0; i < count; i++) table.entries[i] = (int8_t)lrint(values[i] / unit);
    return table;
}
