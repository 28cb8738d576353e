/* Scales and biases from global memory. Each is requested early and converted only when it is
 * used, so that no warp stands waiting for it. */
#pragma once
#include "cuda/kernels/tile.cuh"

INLINE uint32_t request_float(const uint8_t *at, int dtype) {
    uint32_t bits;
    asm volatile("{.reg .pred wide; setp.ne.s32 wide, %2, 0;"
                 "@wide ld.global.b32 %0, [%1]; @!wide ld.global.u16 %0, [%1];}"
                 : "=r"(bits)
                 : "l"(at), "r"((int)(dtype == DTYPE_F32)));
    return bits;
}

INLINE uint32_t request_half(const uint8_t *at) {
    uint32_t bits;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(at));
    return bits;
}

INLINE const uint8_t *element_at(const side_array &a, uint32_t row, uint32_t col) {
    return a.data + row * a.row_step + col * a.col_step;
}

INLINE uint32_t request_element(const side_array &a, uint32_t row, uint32_t col) {
    return request_float(element_at(a, row, col), a.dtype);
}

INLINE float receive_float(uint32_t bits, int dtype) {
    float from_f16 = f16_to_float(bits);
    return dtype == DTYPE_F16 ? from_f16 : bits_float(bits << (dtype == DTYPE_F32 ? 0 : 16));
}

/* A warp holds the activation scales of a tile's rows spread over its lanes. */
#define LANE_SCALES ((TILE_M + 31) / 32)

INLINE void request_x_scales(const product_arguments &p, tile t, uint32_t bits[LANE_SCALES]) {
    EACH(i, LANE_SCALES) {
        bits[i] = request_element(p.by_role[ROLE_X_SCALES],
                                  min(t.m + 32 * i + lane_id(), t.end_m - 1), 0);
    }
}
