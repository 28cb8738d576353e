#include "verify/elements.h"

#include <math.h>

#include "support/temporary.h"

typedef struct narrow_type {
    int fraction_bits, least_exponent; /* the exponent of the smallest normal number */
    uint32_t sign, largest;            /* codes: the sign bit, and the largest finite number */
    bool has_infinity;
} narrow_type;

static narrow_type narrow_type_of(nmm_dtype dtype) {
    if (dtype == NMM_F16) return (narrow_type){10, -14, 0x8000, 0x7BFF, true};
    if (dtype == NMM_BF16) return (narrow_type){7, -126, 0x8000, 0x7F7F, true};
    return (narrow_type){3, -6, 0x80, 0x7E, false};
}

bool is_floating(nmm_dtype dtype) {
    return dtype == NMM_F32 || dtype == NMM_F16 || dtype == NMM_BF16;
}

size_t elements_bytes(nmm_dtype dtype, int64_t count) {
    switch (dtype) {
    case NMM_F32:
    case NMM_I32: return 4 * (size_t)count;
    case NMM_F16:
    case NMM_BF16: return 2 * (size_t)count;
    case NMM_I4: return ((size_t)count + 1) / 2;
    default: return (size_t)count;
    }
}

double unit_roundoff(nmm_dtype dtype) {
    return dtype == NMM_F32 ? 0x1p-24 : 0.5 / (1 << narrow_type_of(dtype).fraction_bits);
}

/* As scalbnf, which is several times slower, for exponents that a double holds. */
static float scaled(float value, int exponent) {
    union {
        uint64_t bits;
        double value;
    } power = {(uint64_t)(1023 + exponent) << 52};
    return (float)(value * power.value);
}

uint32_t encode_narrow(float value, nmm_dtype dtype) {
    narrow_type type = narrow_type_of(dtype);
    if (isnan(value)) return type.sign - 1;
    uint32_t sign = signbit(value) ? type.sign : 0, overflow = type.largest + type.has_infinity;
    if (value == 0) return sign;
    if (isinf(value)) return sign | overflow;
    int exponent = ilogbf(value);
    if (exponent < type.least_exponent) exponent = type.least_exponent;
    /* The leading one of a normal number carries into the exponent field. */
    uint32_t steps = (uint32_t)rintf(scaled(fabsf(value), type.fraction_bits - exponent));
    uint32_t code = ((uint32_t)(exponent - type.least_exponent) << type.fraction_bits) + steps;
    return sign | (code < overflow ? code : overflow);
}

float decode_narrow(uint32_t code, nmm_dtype dtype) {
    narrow_type type = narrow_type_of(dtype);
    uint32_t magnitude = code & (type.sign - 1);
    float sign = code & type.sign ? -1.0F : 1.0F;
    if (magnitude > type.largest)
        return type.has_infinity && magnitude == type.largest + 1 ? sign * INFINITY : NAN;
    uint32_t field = magnitude >> type.fraction_bits, binade = field ? field - 1 : 0;
    uint32_t steps = magnitude - (binade << type.fraction_bits);
    return sign * scaled((float)steps, type.least_exponent + (int)binade - type.fraction_bits);
}

float nearest_in(nmm_dtype dtype, float value) {
    return dtype == NMM_F32 ? value : decode_narrow(encode_narrow(value, dtype), dtype);
}

nmm_array new_array(nmm_dtype dtype, int64_t rows, int64_t cols) {
    int64_t stride = dtype == NMM_I4 ? cols + cols % 2 : cols;
    return (nmm_array){.data = temporary((size_t)rows, elements_bytes(dtype, stride)),
                       .dtype = dtype,
                       .rows = rows,
                       .cols = cols,
                       .row_stride = stride,
                       .col_stride = 1};
}

uint8_t *element_address(const nmm_array *a, int64_t row, int64_t col) {
    int64_t index = row * a->row_stride + col * a->col_stride;
    return (uint8_t *)a->data +
           (a->dtype == NMM_I4 ? (size_t)index / 2 : elements_bytes(a->dtype, index));
}

float get_element(const nmm_array *a, int64_t row, int64_t col) {
    const void *at = element_address(a, row, col);
    switch (a->dtype) {
    case NMM_F32: return *(const float *)at;
    case NMM_F16:
    case NMM_BF16: return decode_narrow(*(const uint16_t *)at, a->dtype);
    case NMM_E4M3: return decode_narrow(*(const uint8_t *)at, a->dtype);
    case NMM_I8: return *(const int8_t *)at;
    case NMM_I32: return (float)*(const int32_t *)at;
    case NMM_I4: {
        int nibble = col % 2 ? *(const uint8_t *)at / 16 : *(const uint8_t *)at % 16;
        return (float)(nibble < 8 ? nibble : nibble - 16);
    }
    default: return *(const uint8_t *)at;
    }
}

void set_element(const nmm_array *a, int64_t row, int64_t col, float value) {
    void *at = element_address(a, row, col);
    uint8_t *byte = at;
    switch (a->dtype) {
    case NMM_F32: *(float *)at = value; break;
    case NMM_F16:
    case NMM_BF16: *(uint16_t *)at = (uint16_t)encode_narrow(value, a->dtype); break;
    case NMM_E4M3: *byte = (uint8_t)encode_narrow(value, a->dtype); break;
    case NMM_I32: *(int32_t *)at = (int32_t)value; break;
    case NMM_I4: {
        int nibble = ((int)value + 16) % 16;
        *byte = (uint8_t)(col % 2 ? *byte % 16 + 16 * nibble : *byte / 16 * 16 + nibble);
        break;
    }
    default: *byte = (uint8_t)(int)value;
    }
}
