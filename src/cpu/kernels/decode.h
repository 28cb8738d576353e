/* Turns packed cells into steps. */
#ifndef NMM_CPU_KERNELS_DECODE_H
#define NMM_CPU_KERNELS_DECODE_H

#include "cpu/kernels/group_terms.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/widen.h"
#include "portable/codes.h"

typedef struct decoder {
    words table[TABLE_VECTORS]; /* of integers, the first has all in each 16 bytes */
    words implied_zeros;        /* floats */
    const float *pairs;
    const expansion *expansion;
    int bits;
} decoder;

PORTABLE decoder make_decoder(coding c, const product *p) {
    const layout *l = p->layout;
    const float *table = (const float *)(p->weight + l->table_at);
    decoder d = {.implied_zeros = (words)splat((float)implied_zero(l)),
                 .pairs = table,
                 .expansion = p->expansion,
                 .bits = l->bits};
    if (c.values == VALUES_TABLE && c.integer) {
        cell_bytes entries;
        memcpy(&entries, p->table.entries, sizeof entries);
        entries += TABLE_EXCESS;
        d.table[0] = broadcast_cell((const uint8_t *)&entries);
    } else if (c.values == VALUES_TABLE) {
        float entries[16];
        for (int i = 0; i < 16; i++) entries[i] = table[i & (l->table_floats - 1)];
        load_table(entries, d.table);
    }
    return d;
}

/* One word of each of a vector of rows. */
typedef struct code_word {
    words codes;
    words upper; /* of integers of 5 or 6 bits: see add_upper_bits() */
} code_word;

/* `cells` and `buffer` are find_cells()'s. */
PORTABLE void load_chunk_cell(coding c, const uint8_t *cells, cell_buffer buffer, int chunk,
                              int cell, code_word loaded[4]) {
    const uint8_t *from = cells + ((int64_t)chunk * chunk_cells(c) + cell) * CELL_STRIDE;
    words codes[4];
    if (c.values == VALUES_TABLE && !c.integer) load_indices(from, codes);
    else load_cells(from, codes);
    EACH(word, 4) {
        loaded[word] = (code_word){codes[word]};
        if (c.bits == 5 || c.bits == 6)
            loaded[word].upper =
                buffer[upper_cell(c.bits, chunk) - BLOCK_CHUNKS][word] >> upper_bit(c.bits, chunk);
    }
}

/* A code at bit b of a mantissa, under the exponent of 2^(23 - b), makes the float 2^(23 - b) +
 * code. With the upper half of a word all ones, a single mask keeps both. */
PORTABLE void uniform_values(coding c, words word, int part, floats zeros, floats values[4]) {
    int width = c.bits, in_half = 16 / width;
    words half = {0};
    EACH(i, 4) {
        int code = 4 * part + i, bit = code % in_half * width;
        if (!bit) half = in_register((code ? word >> 16 : word) | 0xFFFF0000U);
        uint32_t base = (uint32_t)(127 + 23 - bit) << 23, mask = base | ((1U << width) - 1) << bit;
        values[i] = (floats)(half & mask) - (zeros + bits_float(base));
    }
}

PORTABLE void pair_values(const decoder *d, words word, int part, floats values[4]) {
    words indices = (word & 0x0F0F0F0FU) << d->bits | (word >> 4 & 0x0F0F0F0FU);
    EACH(i, 2) gather_pairs(d->pairs, indices, 2 * part + i, &values[2 * i]);
}

PORTABLE void integer_steps(coding c, const decoder *d, code_word word, words zeros,
                            words steps[2]) {
    if (c.order == ORDER_BYTES && (c.bits == 4 || !SIGNED_DOT))
        word.codes ^= c.bits == 8 ? 0x80808080U : 0x88888888U;
    if (part_steps(c) == 1) {
        steps[0] = word.codes;
        return;
    }
    part_nibbles(word.codes, steps);
    if (c.bits == 5 || c.bits == 6) add_upper_bits(c.bits, word.upper, steps);
    if (c.values == VALUES_TABLE && c.halves) trade_byte_pairs(steps);
    EACH(i, 2) {
        if (c.values == VALUES_TABLE) steps[i] = look_up_bytes(d->table[0], steps[i]);
        if (c.zeros) steps[i] += zeros;
    }
}

/* The part_steps() steps of one part of a word, before any scale. `zeros` is load_zeros()'s. */
PORTABLE void decode_part(coding c, const decoder *d, code_word word, int part, words zeros,
                          words steps[4]) {
    if (c.integer) {
        integer_steps(c, d, word, zeros, steps);
        return;
    }
    floats values[4];
    if (c.values == VALUES_TABLE) look_up(d->table, word.codes, part, values);
    else if (c.values == VALUES_PAIRS) pair_values(d, word.codes, part, values);
    else if (c.values == VALUES_E4M3)
        EACH(i, 4) values[i] = e4m3_value(word.codes, i);
    else uniform_values(c, word.codes, part, (floats)zeros, values);
    EACH(i, 4) steps[i] = (words)values[c.halves ? by_turns(i) : i];
}

PORTABLE words add_product(words sums, words step, words x) {
    return in_register((words)multiply_add((floats)step, (floats)x, (floats)sums));
}

PORTABLE const uint8_t *block_at(const product *p, int64_t row_block, int64_t col_block) {
    return p->weight + (row_block * p->layout->col_blocks + col_block) * p->layout->block_bytes;
}

#endif
