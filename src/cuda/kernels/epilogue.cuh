/* From totals to Y: scales, bias, one rounding, and stores straight from registers. A writer builds
 * on this, and defines:
 *
 *   init_writer()                                  called by one thread
 *   start_writer(), stop_writer()                  by every thread
 *   write_tile()                                   by the warps that hold the tile's totals
 *   OUTPUT_STAGES, serve_writer()                  ring stages that it takes; a warp of its own
 */
#pragma once
#include SUMMER
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/side_values.cuh"

#define SCALES_ROWS (QUANTIZES_X && !ROWS_SHARE_SCALES)
#define SCALES_COLUMNS (BLOCK_GROUPS == 0)

typedef struct requested_column {
    uint32_t scale, bias;
} requested_column;

typedef struct column_terms {
    float scale, bias;
} column_terms;

INLINE requested_column request_column(const product_arguments &p, int n) {
    n = min(n, p.n - 1);
    requested_column c = {};
    if (SCALES_COLUMNS)
        c.scale = request_float(p.row_scales + n * (dtype_bits(SCALE_DTYPE) / 8U), SCALE_DTYPE);
    if (DECODER_SCALES) c.scale = request_float(p.row_scales, DTYPE_F32);
    if (p.bias.data) c.bias = request_element(p.bias, 0, n);
    return c;
}

/* Under a floating-point X, it also undoes the decoder's factors, unless a narrowed scale did. */
INLINE float column_scale(uint32_t bits) {
    if (DECODER_SCALES) return bits_float((127 - VALUE_SHIFT + excess_in(bits)) << 23);
    float scale = SCALES_COLUMNS ? receive_float(bits, SCALE_DTYPE) : 1.0F;
    return QUANTIZES_X || NARROWS_SCALES ? scale : scale * value_factor();
}

/* Adding -0 changes no value, not even a zero's sign. */
INLINE column_terms receive_column(const product_arguments &p, requested_column c) {
    float bias = receive_float(c.bias, p.bias.dtype);
    return {column_scale(c.scale), p.bias.data ? bias : -0.0F};
}

INLINE float output_value(total sum, float x_scale, column_terms c) {
    float value = total_value(sum);
    if (!QUANTIZES_X) return fmaf(value, c.scale, c.bias);
    /* In this order, with nothing fused, so that every back end gets the same bits. */
    if (SCALES_ROWS) value *= x_scale;
    if (SCALES_COLUMNS) value *= c.scale;
    return value + c.bias;
}

typedef struct requested_terms {
    uint32_t x_scales[LANE_SCALES];
    requested_column columns[STRIPS][2];
} requested_terms;

INLINE requested_terms request_terms(const product_arguments &p, tile t, seat s) {
    requested_terms r = {};
    if (s.group_k > 0) return r;
    if (SCALES_ROWS) request_x_scales(p, t, 0, r.x_scales);
    EACH(strip, STRIPS)
        EACH(row, 2) {
            r.columns[strip][row] =
                request_column(p, strip_column(t, s, strip) + lane_id() / 4 + 8 * row);
        }
    return r;
}

typedef struct epilogue {
    tile t;
    seat s;
    float x_scales[LANE_SCALES];
    column_terms columns[STRIPS][2];
} epilogue;

INLINE epilogue make_epilogue(const product_arguments &p, tile t, seat s,
                              const requested_terms &r) {
    epilogue e = {t, s};
    EACH(i, LANE_SCALES) e.x_scales[i] = receive_float(r.x_scales[i], p.x_scales.dtype);
    EACH(strip, STRIPS)
        EACH(row, 2) e.columns[strip][row] = receive_column(p, r.columns[strip][row]);
    return e;
}

INLINE void quad_values(const epilogue &e, int strip, int j, const total quad[4], float values[4]) {
    float x_scales[2] = {};
    EACH(i, SCALES_ROWS ? 2 : 0) {
        x_scales[i] = __shfl_sync(ALL_LANES, e.x_scales[j / 4], j % 4 * 8 + lane_id() % 4 * 2 + i);
    }
    EACH(i, 4) values[i] = output_value(quad[i], x_scales[i % 2], e.columns[strip][i / 2]);
}

#define Y_BYTES (Y_DTYPE == DTYPE_F32 ? 4 : 2)

INLINE uint8_t *y_address(const product_arguments &p, int m, int n) {
    return p.y.data + (m * p.y.row_stride + n) * Y_BYTES;
}

/* Columns n, which is even, and n + 1 of a row of a 16-bit Y, which start at `to`. */
INLINE void store_pair(const product_arguments &p, uint8_t *to, bool has_row, int n,
                       uint32_t pair) {
    bool inside = has_row && n < p.n;
    store_word_if(inside && p.y_takes_pairs, to, pair);
    store_half_if(inside && !p.y_takes_pairs, to, pair);
    store_half_if(has_row && n + 1 < p.n && !p.y_takes_pairs, to + 2, pair >> 16);
}

INLINE void store_quad(const product_arguments &p, const epilogue &e, int strip, int j,
                       const total quad[4]) {
    float values[4];
    quad_values(e, strip, j, quad, values);
    /* In 16 bits, lanes with adjacent columns trade, so that a store fills whole sectors. */
    bool odd = Y_BYTES == 2 && lane_id() & 4;
    int m = e.t.m + lane_id() % 4 * 2,
        n = strip_column(e.t, e.s, 0) + lane_id() / 4 + (odd ? 7 : 0);
    int64_t pitch = p.y.row_stride * Y_BYTES;
    uint8_t *to = y_address(p, m, n) + 8 * j * pitch + strip * BLOCK_ROWS * Y_BYTES;
    m += 8 * j, n += strip * BLOCK_ROWS;
    if (Y_BYTES == 4) {
        EACH(i, 4) {
            store_word_if(m + i % 2 < p.m && n + i / 2 * 8 < p.n,
                          to + i % 2 * pitch + i / 2 * 8 * Y_BYTES, float_bits(values[i]));
        }
        return;
    }
    uint32_t near = round_pair(Y_DTYPE, values[0], values[1]);
    uint32_t far = round_pair(Y_DTYPE, values[2], values[3]);
    uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? near : far, 4);
    uint32_t left = odd ? traded : near, right = odd ? far : traded;
    store_pair(p, to, m < p.m, n, pick_bytes(left, right, 0x5410));
    store_pair(p, to + pitch, m + 1 < p.m, n, pick_bytes(left, right, 0x7632));
}

/* Quads travel between threads as 16 bytes. */
INLINE uint4 quad_words(const total quad[4]) {
    uint4 words;
    memcpy(&words, quad, sizeof words);
    return words;
}

INLINE void add_shared_quad(total quad[4], uint32_t offset) {
    uint4 words = *(const uint4 *)(shared + offset);
    total other[4];
    memcpy(other, &words, sizeof words);
    EACH(i, 4) quad[i] += other[i];
}

/* Where the thread's quad number `slot` stands in a buffer of quads. */
INLINE uint32_t quad_offset(int slot) {
    return (slot * OUTPUT_THREADS + threadIdx.x % OUTPUT_THREADS) * QUAD_BYTES;
}
