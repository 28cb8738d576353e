/* From a total to its value in Y. Every writer's every store takes its value from output_value().
 *
 * The terms are requested before a tile's main loop and received after it, so that no warp stands
 * waiting for them. */
#pragma once
#include SUMMER

typedef struct requested_column {
    uint32_t scale, bias;
} requested_column;

typedef struct column_terms {
    float
        unlift; /* under a floating-point X, or FOLDS: from the MMA's operands back to W's values */
    float scale, bias;
} column_terms;

INLINE requested_column request_column(const product_arguments &p, tile t, int n) {
    n = min(n, p.n - 1);
    requested_column c = {};
    if (W_SCALE_IN_EPILOGUE)
        c.scale = request_float(t.weight.row_scales + n * (dtype_bits(ROW_SCALE_DTYPE) / 8U),
                                ROW_SCALE_DTYPE);
    if (p.by_role[ROLE_BIAS].data) c.bias = request_element(p.by_role[ROLE_BIAS], t.expert, n);
    return c;
}

/* Adding -0 changes no value, not even a zero's sign. */
INLINE column_terms receive_column(const product_arguments &p, requested_column c, float unlift) {
    float bias = receive_float(c.bias, p.by_role[ROLE_BIAS].dtype);
    return {unlift, receive_float(c.scale, ROW_SCALE_DTYPE),
            p.by_role[ROLE_BIAS].data ? bias : -0.0F};
}

/* X * W^T + bias. */
INLINE float linear_value(total sum, float x_scale, column_terms c) {
    float value = total_value(sum);
    if (!QUANTIZES_X && W_SCALE_IN_EPILOGUE) return fmaf(value * c.unlift, c.scale, c.bias);
    if (!QUANTIZES_X) return fmaf(value, c.unlift, c.bias);
    /* In this order, with nothing fused, so that every back end gets the same bits. */
    if (X_SCALE_IN_EPILOGUE) value *= x_scale;
    if (FOLDS) value *= c.unlift;
    if (W_SCALE_IN_EPILOGUE) value *= c.scale;
    return value + c.bias;
}

/* It stays predicated, so that the loads of many outputs can be in flight together. */
INLINE float residual_at(const product_arguments &p, position at) {
    const side_array &r = p.by_role[ROLE_RESIDUAL];
    bool wide = r.dtype == DTYPE_F32;
    uint32_t bits = 0;
    asm volatile("{.reg .pred p, q; setp.ne.s32 p, %2, 0; setp.ne.s32 q, %3, 0;"
                 "@p ld.global.b32 %0, [%1]; @q ld.global.u16 %0, [%1];}"
                 : "+r"(bits)
                 : "l"(r.data + (uint32_t)at.m * r.row_step + (uint32_t)at.n * r.col_step),
                   "r"((int)(at.inside && wide)), "r"((int)(at.inside && !wide)));
    return receive_float(bits, r.dtype);
}

/* No registers could hold it during the main loop, so it waits in L2. */
INLINE void prefetch_residual(const product_arguments &p, tile t, warp_coord warp) {
    const side_array &r = p.by_role[ROLE_RESIDUAL];
    KEEP_ROLLED
    for (int m = t.m + lane_id(); m < min(t.m + TILE_M, t.end_m); m += 32)
        EACH(strip, OUTPUT_STRIPS) {
            uint32_t n = min(strip_column(p, t, warp, strip), output_cols(p) - 1);
            prefetch_line(r.data + (uint32_t)m * r.row_step + n * r.col_step);
        }
}

/* Y[at.m, at.n] before its one rounding, from its linear value and, under a gate, its partner's.
 * Memory may be read only where `at.inside`. A writer that has the residual in registers passes
 * those as `staged`, and this is their value number `i`. */
INLINE float output_value(const product_arguments &p, position at, float value, float up,
                          const uint32_t *staged = nullptr, int i = 0) {
    if (GATE) value = gate_value(GATE, p.gate, value, up);
    if (!HAS_OPERAND(ROLE_RESIDUAL)) return value;
    return value +
           (staged ? receive_float(staged[i / 2] >> i % 2 * 16, Y_DTYPE) : residual_at(p, at));
}

typedef struct requested_terms {
    uint32_t x_scales[LANE_SCALES];
    requested_column columns[STRIPS][2];
} requested_terms;

INLINE requested_terms request_terms(const product_arguments &p, tile t, warp_coord warp) {
    requested_terms r = {};
    if (warp.warpgroup_k > 0) return r;
    if (HAS_OPERAND(ROLE_RESIDUAL) && !p.residual_has_map) prefetch_residual(p, t, warp);
    if (X_SCALE_IN_EPILOGUE) request_x_scales(p, t, r.x_scales);
    EACH(strip, STRIPS)
        EACH(row, 2)
            r.columns[strip][row] = request_column(p, t, thread_column(p, t, warp, strip, row));
    return r;
}

/* All that a thread needs to finish its part of a tile. */
typedef struct epilogue {
    tile t;
    int rows; /* that were multiplied; a constant */
    warp_coord warp;
    float x_scales[LANE_SCALES];
    column_terms columns[STRIPS][2];
} epilogue;

INLINE epilogue make_epilogue(const product_arguments &p, tile t, int rows, warp_coord warp,
                              const requested_terms &r, const tile_lifts &lifts) {
    epilogue e = {t, rows, warp};
    EACH(i, LANE_SCALES)
        e.x_scales[i] = receive_float(r.x_scales[i], p.by_role[ROLE_X_SCALES].dtype);
    EACH(strip, STRIPS)
        EACH(row, 2)
            e.columns[strip][row] =
                receive_column(p, r.columns[strip][row], row_unlift(lifts, strip, row));
    return e;
}

/* The outputs of accumulator fragment `j` of an output strip: two for each of the thread's columns
 * of Y. The whole warp calls it. */
INLINE void output_values(const product_arguments &p, const epilogue &e, int strip, int j,
                          const total totals[STRIPS][STRIP_SUMS], float values[2 * THREAD_COLS],
                          const uint32_t *staged = nullptr) {
    /* Or the assembler starts a whole tile's loads at once, and runs out of registers. */
    if (HAS_OPERAND(ROLE_RESIDUAL) && !staged && j % 4 == 0) __syncwarp();
    float x_scales[2] = {};
    EACH(i, X_SCALE_IN_EPILOGUE ? 2 : 0) {
        x_scales[i] = __shfl_sync(ALL_LANES, e.x_scales[j / 4], j % 4 * 8 + lane_id() % 4 * 2 + i);
    }
    EACH(i, 2 * THREAD_COLS) {
        float linear[2] = {};
        EACH(half, 1 + IS_GATED) {
            int its_strip = STRADDLES ? 0 : strip + half, row = STRADDLES ? half : i / 2;
            linear[half] = linear_value(totals[its_strip][4 * j + 2 * row + i % 2], x_scales[i % 2],
                                        e.columns[its_strip][row]);
        }
        position at = position_of(p, e.t, e.warp, strip, 4 * j + i);
        values[i] = output_value(p, at, linear[0], linear[1], staged, i);
    }
}
