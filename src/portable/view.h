/* A checked operand, and access to it by octets: eight elements that are adjacent in a row. */
#ifndef NMM_PORTABLE_VIEW_H
#define NMM_PORTABLE_VIEW_H

#include "portable/numbers.h"

/* An nmm_array with its strides filled in. A vector is one row. `data` is NULL if it is absent. */
typedef struct view {
    uint8_t *data;
    int64_t rows, cols, row_stride, col_stride;
    int dtype;
} view;

PORTABLE int64_t view_index(const view *v, int64_t row, int64_t col) {
    return row * v->row_stride + col * v->col_stride;
}

PORTABLE uint8_t *view_address(const view *v, int64_t row, int64_t col) {
    return v->data + (view_index(v, row, col) * dtype_bits(v->dtype) >> 3);
}

PORTABLE float view_float(const view *v, int64_t row, int64_t col) {
    return load_float(v->data, v->dtype, view_index(v, row, col));
}

/* An element of an 8-bit view, or of an int4 view widened to int8. */
PORTABLE uint8_t view_byte(const view *v, int64_t row, int64_t col) {
    uint8_t byte = *view_address(v, row, col);
    if (v->dtype != DTYPE_I4) return byte;
    return (uint8_t)(((byte >> (col & 1) * 4 & 15) ^ 8) - 8);
}

/* Whether `count` elements from this one on can move as aligned 16-byte words. */
PORTABLE bool view_is_wide(const view *v, int64_t row, int64_t col, int count) {
    return v->col_stride == 1 && col + count <= v->cols &&
           (uintptr_t)view_address(v, row, col) % 16 == 0;
}

/* Moves 16 aligned bytes in one access. */
PORTABLE void move_16_bytes(void *to, const void *from) {
#ifdef __CUDACC_RTC__
    *(uint4 *)to = *(const uint4 *)from;
#else
    memcpy(to, from, 16);
#endif
}

typedef union __attribute__((aligned(16))) octet_bytes {
    float f32[8];
    uint16_t narrow[8];
    uint32_t words[8];
} octet_bytes;

/* For an octet that is wide. */
PORTABLE void fetch_octet(const view *v, int64_t row, int64_t col, octet_bytes *raw) {
    const uint8_t *from = view_address(v, row, col);
    move_16_bytes(raw, from);
    if (v->dtype == DTYPE_F32) move_16_bytes(raw->f32 + 4, from + 16);
}

PORTABLE void widen_octet(int dtype, const octet_bytes *raw, float values[8]) {
    if (dtype == DTYPE_F32) {
        EACH(i, 8) values[i] = raw->f32[i];
    } else if (dtype == DTYPE_F16) {
        EACH(i, 8) values[i] = f16_to_float(raw->narrow[i]);
    } else {
        EACH(i, 8)
            values[i] =
                bits_float(i % 2 ? raw->words[i / 2] & 0xFFFF0000U : raw->words[i / 2] << 16);
    }
}

/* Reads floating-point elements. Those past the row's end are zeros. */
PORTABLE void load_octet(const view *v, int64_t row, int64_t col, float values[8]) {
    if (!view_is_wide(v, row, col, 8)) {
        EACH(i, 8) values[i] = col + i < v->cols ? view_float(v, row, col + i) : 0.0F;
        return;
    }
    octet_bytes raw;
    fetch_octet(v, row, col, &raw);
    widen_octet(v->dtype, &raw, values);
}

/* For an octet that is wide. */
PORTABLE void store_wide_octet(const view *v, int64_t row, int64_t col, const float values[8]) {
    uint8_t *to = view_address(v, row, col);
    octet_bytes raw;
    if (v->dtype == DTYPE_F32) {
        EACH(i, 8) raw.f32[i] = values[i];
        move_16_bytes(to + 16, raw.f32 + 4);
    } else if (v->dtype == DTYPE_F16) {
        EACH(i, 8) raw.narrow[i] = float_to_f16(values[i]);
    } else {
        EACH(i, 8) raw.narrow[i] = float_to_bf16(values[i]);
    }
    move_16_bytes(to, &raw);
}

/* Writes floating-point elements, but none past the row's end. */
PORTABLE void store_octet(const view *v, int64_t row, int64_t col, const float values[8]) {
    if (view_is_wide(v, row, col, 8)) {
        store_wide_octet(v, row, col, values);
        return;
    }
    EACH(i, 8) {
        if (col + i < v->cols)
            store_float(v->data, v->dtype, view_index(v, row, col + i), values[i]);
    }
}

#endif
