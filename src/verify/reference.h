/* What is right, in plain C on the plain layout. It shares no code with the library. */
#ifndef NMM_VERIFY_REFERENCE_H
#define NMM_VERIFY_REFERENCE_H

#include "verify/elements.h"

typedef enum code_kind {
    CODES_UNIFORM,
    CODES_E4M3,
    CODES_E2M1,
    CODES_TABLE,
    CODES_PAIRS
} code_kind;

typedef struct ref_weight {
    nmm_format format;
    /* On the host, one code to a byte. It holds the NormalFloat families' table too. */
    nmm_plain plain;
    int bits;
    code_kind kind;
    nmm_dtype x_codes;              /* none if activations stay floating point */
    bool by_quantize_x;             /* a product asked for x_codes */
    bool is_gguf, has_offsets;      /* one of GGUF's own types; whose `zeros` are offsets */
    int64_t scale_rows, scale_cols; /* the rectangle of W under one scale */
    int64_t x_scale_span;           /* the columns of X under one scale */
} ref_weight;

/* A weight of zeros, with every member that the format has, in temporary memory. */
ref_weight ref_new_weight(const nmm_format *format);
/* Takes on what a product's flags say of X. */
void ref_follow_flags(ref_weight *w, uint32_t flags);
/* Whether sums are formed in int32 and scaled once. */
bool ref_is_integer(const ref_weight *w);

int ref_zero_point(const ref_weight *w, int64_t row, int64_t col);
float ref_e2m1_value(int code);
/* Writes value(code) - zero for each column of a row. */
void ref_code_values(const ref_weight *w, int64_t row, float *values);
/* The largest magnitude that any code could have there. */
float ref_largest_value(const ref_weight *w, int64_t row, int64_t col);
/* With their super-scales. W = value * scale - offset. */
float ref_scale(const ref_weight *w, int64_t row, int64_t col);
float ref_offset(const ref_weight *w, int64_t row, int64_t col);
/* The second factor of nvfp4; 1 for the others. */
float ref_row_scale(const ref_weight *w, int64_t row);
/* These take a place in `scales`. The scale is rounded to nearest; an e8m0 one down. */
float ref_scale_at(const ref_weight *w, int64_t band, int64_t group);
void ref_set_scale(const ref_weight *w, int64_t band, int64_t group, float scale);
/* Sets the codes, scales and zeros. The table and the permutation are already in place. */
void ref_quantize(const ref_weight *w, const nmm_array *dense);
void ref_dequantize(const ref_weight *w, const nmm_array *dense);
/* The codes as little-endian bit streams. */
nmm_array ref_bit_stream(const ref_weight *w);

/* Rotates each block of `size` values; 0 leaves them alone. It is its own inverse. */
void ref_rotate(float *values, int64_t count, int size);
/* Reads a row of X or of a dense weight, gathered or smoothed, and rotated. */
typedef enum ref_side { ROW_OF_X, ROW_OF_W } ref_side;
void ref_change_basis(const ref_weight *w, ref_side side, const nmm_array *from, int64_t row,
                      float *values);
/* Replaces a row's values by those of their codes, and writes a scale for each x_scale_span. */
void ref_quantize_activations(const ref_weight *w, float *values, float *scales);

#endif
