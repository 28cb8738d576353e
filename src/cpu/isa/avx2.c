/* The vector layer for AVX2, with FMA and F16C. */
#include <immintrin.h>

#define LANES 8
#define PANEL_VECTORS 2
#define NARROW_DOT 1
#define SIGNED_DOT 0
#define SHUFFLES_BYTES 1
#define VECTOR_REGISTER "x"
#define TABLE_VECTORS 4
#include "cpu/kernels/lanes.h"

/* rows[r] holds the cells of rows r and r + 4. A blend, unlike an insertion, needs no shuffle unit.
 */
PORTABLE void load_rows(const uint8_t *from, __m256i rows[4]) {
    const __m128i *cells = (const __m128i *)from;
    EACH(r, 4) {
        __m256i low = _mm256_castsi128_si256(_mm_loadu_si128(cells + r));
        __m256 high = _mm256_broadcast_ps((const __m128 *)(cells + r + 4));
        rows[r] = _mm256_blend_epi32(low, (__m256i)high, 0xF0);
    }
}

PORTABLE void load_cells(const uint8_t *from, words cell[4]) {
    __m256i rows[4];
    load_rows(from, rows);
    __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
    __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    cell[0] = (words)_mm256_unpacklo_epi64(low01, low23);
    cell[1] = (words)_mm256_unpackhi_epi64(low01, low23);
    cell[2] = (words)_mm256_unpacklo_epi64(high01, high23);
    cell[3] = (words)_mm256_unpackhi_epi64(high01, high23);
}

PORTABLE words broadcast_cell(const uint8_t *from) {
    return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
}

PORTABLE words load_u8(const uint8_t *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

PORTABLE words load_u16(const uint8_t *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}

PORTABLE floats load_f16(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

PORTABLE void store_f16(uint8_t *to, floats values) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PORTABLE cell_bytes shuffle_bytes(cell_bytes bytes, cell_bytes indices) {
    return (cell_bytes)_mm_shuffle_epi8((__m128i)bytes, (__m128i)indices);
}

PORTABLE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
PORTABLE floats lesser_lanes(floats a, floats b) { return _mm256_min_ps(a, b); }

PORTABLE words dot(words sums, words weights, words x) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    return (words)_mm256_add_epi16((__m256i)sums, pairs);
}

PORTABLE words widen_sums(words sums, int factor) {
    return (words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16((short)factor));
}

/* table[b] holds byte b of every entry, in both halves. */
PORTABLE void load_table(const float entries[16], words table[TABLE_VECTORS]) {
    uint8_t planes[4][VECTOR_BYTES];
    for (int b = 0; b < 4; b++)
        for (int i = 0; i < VECTOR_BYTES; i++)
            planes[b][i] = (uint8_t)(float_bits(entries[i % 16]) >> 8 * b);
    memcpy(table, planes, sizeof planes);
}

/* In each half, lane j of to[i] gets byte 4i + j of each of the four vectors. */
PORTABLE void interleave_bytes(const __m256i from[4], words to[4]) {
    __m256i lower = _mm256_unpacklo_epi8(from[0], from[1]);
    __m256i upper = _mm256_unpacklo_epi8(from[2], from[3]);
    to[0] = (words)_mm256_unpacklo_epi16(lower, upper);
    to[1] = (words)_mm256_unpackhi_epi16(lower, upper);
    lower = _mm256_unpackhi_epi8(from[0], from[1]);
    upper = _mm256_unpackhi_epi8(from[2], from[3]);
    to[2] = (words)_mm256_unpacklo_epi16(lower, upper);
    to[3] = (words)_mm256_unpackhi_epi16(lower, upper);
}

/* look_up() transposes every 4 by 4 bytes, so these come transposed. */
PORTABLE void load_indices(const uint8_t *from, words cell[4]) {
    __m256i rows[4];
    load_rows(from, rows);
    interleave_bytes(rows, cell);
}

/* Looks up each byte of the entries apart. Shuffles set the pace, and a shift would take their
 * unit, so a multiplication stands in for it. */
PORTABLE void look_up(const words table[TABLE_VECTORS], words nibbles, int high, floats values[4]) {
    if (high) nibbles = (words)_mm256_mulhi_epu16((__m256i)nibbles, _mm256_set1_epi16(1 << 12));
    __m256i codes = (__m256i)(nibbles & 0x0F0F0F0F), bytes[4];
    EACH(b, 4) bytes[b] = _mm256_shuffle_epi8((__m256i)table[b], codes);
    words entries[4];
    interleave_bytes(bytes, entries);
    EACH(i, 4) values[i] = (floats)entries[i];
}

PORTABLE words look_up_bytes(words table, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

/* Single loads, since the gather instructions are slower on many CPUs. */
PORTABLE void gather_pairs(const float *pairs, words indices, int byte, floats values[2]) {
    __asm__("" : "+m"(indices)); /* a byte is cheaper to load than to extract */
    const uint8_t *index = (const uint8_t *)&indices + byte;
    __m256 halves[2];
    EACH(half, 2) {
        __m256i loaded[4];
        EACH(i, 4) {
            int64_t lane = 2 * half + i % 2 + i / 2 * 4, pair = 0;
            memcpy(&pair, pairs + 2 * (int64_t)index[4 * lane], sizeof pair);
            loaded[i] = _mm256_set1_epi64x(pair);
        }
        halves[half] =
            (__m256)_mm256_blend_epi32(_mm256_blend_epi32(loaded[0], loaded[1], 0xCC),
                                       _mm256_blend_epi32(loaded[2], loaded[3], 0xCC), 0xF0);
    }
    values[0] = _mm256_shuffle_ps(halves[0], halves[1], 0x88);
    values[1] = _mm256_shuffle_ps(halves[0], halves[1], 0xDD);
}

#define KERNEL_SET avx2_kernels
#include "cpu/kernels/all.h"
