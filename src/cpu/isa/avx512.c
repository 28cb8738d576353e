/* The vector layer for AVX-512 with VNNI. */
#include <immintrin.h>

#define LANES 16
#define PANEL_VECTORS 4
#define NARROW_DOT 0
#define SIGNED_DOT 0
#define SHUFFLES_BYTES 1
#define VECTOR_REGISTER "v"
#define TABLE_VECTORS 1
#include "cpu/kernels/lanes.h"

static const words evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};

/* Picks lanes by their index in `a` followed by `b`. */
PORTABLE words pick(words a, words b, words index) {
    return (words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)index, (__m512i)b);
}

/* Twice parting the even words from the odd ones leaves every fourth word together. */
PORTABLE void load_cells(const uint8_t *from, words cell[4]) {
    words rows[4];
    EACH(i, 4) rows[i] = load_words(from + i * sizeof(words));
    EACH(odd, 2) {
        words first = pick(rows[0], rows[1], evens + odd);
        words second = pick(rows[2], rows[3], evens + odd);
        cell[odd] = pick(first, second, evens);
        cell[odd + 2] = pick(first, second, evens + 1);
    }
}

PORTABLE words broadcast_cell(const uint8_t *from) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)from));
}

PORTABLE words load_u8(const uint8_t *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

PORTABLE words load_u16(const uint8_t *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

PORTABLE floats load_f16(const uint8_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

PORTABLE void store_f16(uint8_t *to, floats values) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PORTABLE cell_bytes shuffle_bytes(cell_bytes bytes, cell_bytes indices) {
    return (cell_bytes)_mm_shuffle_epi8((__m128i)bytes, (__m128i)indices);
}

PORTABLE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
PORTABLE floats lesser_lanes(floats a, floats b) { return _mm512_min_ps(a, b); }

PORTABLE words dot(words sums, words weights, words x) {
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

PORTABLE words widen_sums(words sums, int factor) { return sums * factor; }

PORTABLE void load_table(const float entries[16], words table[TABLE_VECTORS]) {
    table[0] = load_words(entries);
}

PORTABLE void load_indices(const uint8_t *from, words cell[4]) { load_cells(from, cell); }

/* The permutation reads only the low four bits of an index. */
PORTABLE void look_up(const words table[TABLE_VECTORS], words nibbles, int high, floats values[4]) {
    EACH(i, 4)
        values[i] =
            _mm512_permutexvar_ps((__m512i)(nibbles >> (8 * i + 4 * high)), (__m512)table[0]);
}

PORTABLE words look_up_bytes(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

PORTABLE void gather_pairs(const float *pairs, words indices, int byte, floats values[2]) {
    __m512i at = (__m512i)(indices >> 8 * byte & 255);
    words first = (words)_mm512_i32gather_epi64(_mm512_castsi512_si256(at), pairs, 8);
    words second = (words)_mm512_i32gather_epi64(_mm512_extracti64x4_epi64(at, 1), pairs, 8);
    EACH(odd, 2) values[odd] = (floats)pick(first, second, evens + odd);
}

#define KERNEL_SET avx512_kernels
#include "cpu/kernels/all.h"
