/* Reading and writing an octet of activation codes, which is held as a code to a byte. */
#pragma once
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/ptx.cuh"

INLINE uint2 load_codes(const view &from, int64_t row, int col) {
    uint32_t words[2] = {};
    EACH(i, 8) {
        if (col + i < from.cols)
            words[i / 4] |= (uint32_t)view_byte(&from, row, col + i) << i % 4 * 8;
    }
    return {words[0], words[1]};
}

INLINE uint32_t four_codes(const float ratios[4]) {
    uint32_t pairs[2];
    EACH(i, 2) {
        pairs[i] = pick_bytes(ratio_code(ratios[2 * i], X_CODES),
                              ratio_code(ratios[2 * i + 1], X_CODES), 0x40);
    }
    return pick_bytes(pairs[0], pairs[1], 0x5410);
}

INLINE uint32_t code_at(uint2 codes, int i) {
    return (i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 255;
}

INLINE void store_for_int4_mma(const view &to, int64_t row, int col, uint2 codes) {
    uint32_t mask = 0x0F0F0F0FU;
    uint2 low = {codes.x & mask, codes.y & mask};
    uint2 high = {__shfl_xor_sync(ALL_LANES, low.x, 2), __shfl_xor_sync(ALL_LANES, low.y, 2)};
    if (col % 32 >= 16) return;
    *(uint2 *)view_address(&to, row, col + col % 32) = {low.x | high.x << 4, low.y | high.y << 4};
}

/* Under CODES_FOR_F16_MMA, the even ones of each 16 columns come first. */
INLINE void store_as_f16(const view &to, int64_t row, int col, uint2 codes) {
    bool in_order = CODE_FORM == CODES_AS_F16;
    EACH(part, 2) {
        float values[4];
        EACH(i, 4)
            values[i] = e4m3_to_float(code_at(codes, in_order ? 4 * part + i : 2 * i + part));
        *(uint2 *)view_address(&to, row,
                               in_order ? col + 4 * part : col - col % 16 / 2 + 8 * part) = {
            round_pair(DTYPE_F16, values[0], values[1]),
            round_pair(DTYPE_F16, values[2], values[3])};
    }
}

/* Neighbouring lanes hold neighbouring octets, and trade codes until each has 8 bytes to store. */
INLINE void store_for_folding(const view &to, int64_t row, int col, uint2 codes) {
    EACH(round, CODE_FORM == CODES_FOR_HALVES ? 2 : 1) {
        if (round == 1) /* the even columns, and the odd ones */
            codes = {pick_bytes(codes.x, codes.y, 0x6240), pick_bytes(codes.x, codes.y, 0x7351)};
        bool is_second = col / 8 >> round & 1;
        uint32_t others = __shfl_xor_sync(ALL_LANES, is_second ? codes.x : codes.y, 1 << round);
        codes = {is_second ? others : codes.x, is_second ? codes.y : others};
    }
    if (col >= (int)to.cols) return;
    *(uint2 *)view_address(&to, row, col) = {pick_bytes(codes.x, codes.y, 0x5410),
                                             pick_bytes(codes.x, codes.y, 0x7632)};
}

INLINE void store_plain_codes(const view &to, int64_t row, int col, uint2 codes, bool whole) {
    uint8_t *at = view_address(&to, row, col);
    if (whole && to.dtype == DTYPE_I4) {
        uint32_t even = pick_bytes(codes.x, codes.y, 0x6420),
                 odd = pick_bytes(codes.x, codes.y, 0x7531);
        *(uint32_t *)at = and_or(even, 0x0F0F0F0FU, odd << 4 & 0xF0F0F0F0U);
    } else if (to.dtype == DTYPE_I4) {
        EACH(i, 4) {
            if (col + 2 * i < to.cols)
                at[i] = (code_at(codes, 2 * i) & 15) | code_at(codes, 2 * i + 1) << 4;
        }
    } else if (whole || (col + 8 <= to.cols && (uintptr_t)at % 8 == 0)) {
        *(uint2 *)at = codes;
    } else {
        EACH(i, 8)
            if (col + i < to.cols) at[i] = code_at(codes, i);
    }
}

/* `whole` promises that the rows of `to` are whole, aligned octets. */
INLINE void store_codes(const view &to, int64_t row, int col, uint2 codes, bool whole = false) {
    if (CODE_FORM == CODES_FOR_INT4_MMA) store_for_int4_mma(to, row, col, codes);
    else if (CODE_FORM == CODES_FOR_FOLDING || CODE_FORM == CODES_FOR_HALVES)
        store_for_folding(to, row, col, codes);
    else if (col >= (int)to.cols) return;
    else if (TO_DTYPE == DTYPE_F16) store_as_f16(to, row, col, codes);
    else store_plain_codes(to, row, col, codes, whole);
}
