/* The vector layer in plain C, for any CPU. The compiler maps it to 128-bit vectors. */
#define LANES 4
#define PANEL_VECTORS 2
#define NARROW_DOT 1
#define SIGNED_DOT 0
#define SHUFFLES_BYTES 0
#define TABLE_VECTORS 4
#ifdef __x86_64__
#define VECTOR_REGISTER "x"
#endif
#include "cpu/kernels/lanes.h"

typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));

PORTABLE void load_cells(const uint8_t *from, words cell[4]) {
    words rows[LANES];
    memcpy(rows, from, sizeof rows);
    EACH(w, 4) cell[w] = (words){rows[0][w], rows[1][w], rows[2][w], rows[3][w]};
}

PORTABLE words broadcast_cell(const uint8_t *from) { return load_words(from); }

PORTABLE words load_u8(const uint8_t *from) { return (words){from[0], from[1], from[2], from[3]}; }

PORTABLE words load_u16(const uint8_t *from) {
    const uint16_t *codes = (const uint16_t *)from;
    return (words){codes[0], codes[1], codes[2], codes[3]};
}

PORTABLE floats load_f16(const uint8_t *from) {
    floats values = {0};
    EACH(lane, LANES) values[lane] = load_float(from, DTYPE_F16, lane);
    return values;
}

PORTABLE void store_f16(uint8_t *to, floats values) {
    EACH(lane, LANES) store_float(to, DTYPE_F16, lane, values[lane]);
}

PORTABLE cell_bytes shuffle_bytes(cell_bytes bytes, cell_bytes indices) {
    cell_bytes picked = {0};
    EACH(i, CELL_BYTES) picked[i] = indices[i] < CELL_BYTES ? bytes[indices[i]] : 0;
    return picked;
}

PORTABLE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

PORTABLE floats lesser_lanes(floats a, floats b) {
    return (floats)select_lanes((words)(a < b), (words)a, (words)b);
}

PORTABLE words dot(words sums, words weights, words x) {
    shorts even = ((shorts)weights & 0xFF) * ((shorts)((unsigned_shorts)x << 8) >> 8);
    shorts odd = ((shorts)weights >> 8) * ((shorts)x >> 8);
    return (words)((shorts)sums + even + odd);
}

PORTABLE words widen_sums(words sums, int factor) {
    return (words)((((integers)(sums << 16) >> 16) + ((integers)sums >> 16)) * factor);
}

PORTABLE void load_table(const float entries[16], words table[TABLE_VECTORS]) {
    memcpy(table, entries, 16 * sizeof *entries);
}

PORTABLE void load_indices(const uint8_t *from, words cell[4]) { load_cells(from, cell); }

PORTABLE void look_up(const words table[TABLE_VECTORS], words nibbles, int high, floats values[4]) {
    const uint32_t *entries = (const uint32_t *)table;
    EACH(i, 4) {
        words codes = nibbles >> (8 * i + 4 * high) & 15;
        values[i] = (floats)(words){entries[codes[0]], entries[codes[1]], entries[codes[2]],
                                    entries[codes[3]]};
    }
}

PORTABLE words look_up_bytes(words table, words indices) {
    uint8_t entries[CELL_BYTES], bytes[CELL_BYTES];
    store_words(entries, table);
    store_words(bytes, indices);
    KEEP_ROLLED for (int i = 0; i < CELL_BYTES; i++) bytes[i] = entries[bytes[i]];
    return load_words(bytes);
}

PORTABLE void gather_pairs(const float *pairs, words indices, int byte, floats values[2]) {
    words at = (indices >> 8 * byte & 255) * 2;
    EACH(i, 2) {
        const float *from = pairs + i;
        values[i] = (floats){from[at[0]], from[at[1]], from[at[2]], from[at[3]]};
    }
}

#define KERNEL_SET generic_kernels
#include "cpu/kernels/all.h"
