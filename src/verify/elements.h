/* The reference's own number formats, and host arrays of them. */
#ifndef NMM_VERIFY_ELEMENTS_H
#define NMM_VERIFY_ELEMENTS_H

#include <stdbool.h>

#include "nibblemm.h"

bool is_floating(nmm_dtype dtype);
/* The bytes that `count` adjacent elements take. */
size_t elements_bytes(nmm_dtype dtype, int64_t count);
double unit_roundoff(nmm_dtype dtype);

/* For fp16, bf16 and e4m3. Ties go to even; e4m3 saturates, and the others overflow. */
uint32_t encode_narrow(float value, nmm_dtype dtype);
float decode_narrow(uint32_t code, nmm_dtype dtype);
/* The nearest value of a floating-point dtype, or of e4m3. */
float nearest_in(nmm_dtype dtype, float value);

/* Contiguous and zeroed, in temporary memory. Its strides are filled in, as the others here need.
 */
nmm_array new_array(nmm_dtype dtype, int64_t rows, int64_t cols);
uint8_t *element_address(const nmm_array *a, int64_t row, int64_t col);
float get_element(const nmm_array *a, int64_t row, int64_t col);
/* An integer dtype takes only values that it can hold. */
void set_element(const nmm_array *a, int64_t row, int64_t col, float value);

#endif
