/* Turns packed cells into steps. A step is a vector that meets one word of X in a multiplication:
 * a column of floats, or four columns of bytes. */
#ifndef NMM_CPU_KERNELS_DECODE_H
#define NMM_CPU_KERNELS_DECODE_H

#include "cpu/kernel_set.h"
#include "cpu/kernels/floats.h"

/* What a kernel is specialized for. It is always a constant, so that tests of it cost nothing. */
typedef struct coding {
    int values, order;
    bool bytes;  /* 8-bit codes; all narrower ones are read as nibbles */
    bool halves; /* each half of a chunk has its own scale; their steps come by turns */
} coding;

// clang-format off
/* Applies a macro to the name and the members of every coding that a format can have. */
#define EACH_CODING(apply) \
    apply(int4, VALUES_UNIFORM, ORDER_BYTES, false, false) \
    apply(int8, VALUES_UNIFORM, ORDER_BYTES, true, false) \
    apply(uniform4, VALUES_UNIFORM, ORDER_HALVES, false, false) \
    apply(uniform8, VALUES_UNIFORM, ORDER_HALVES, true, false) \
    apply(fp8, VALUES_E4M3, ORDER_BYTES, true, false) \
    apply(fp8a16, VALUES_E4M3, ORDER_HALVES, true, false) \
    apply(table, VALUES_TABLE, ORDER_PAIRS, false, false) \
    apply(halves, VALUES_TABLE, ORDER_PAIRS, false, true) \
    apply(pairs, VALUES_PAIRS, ORDER_PAIRS, false, false)
// clang-format on

PORTABLE bool is_integer(coding c) { return c.values == VALUES_UNIFORM && c.order == ORDER_BYTES; }

PORTABLE bool is_coded(coding c, const layout *l) {
    return c.values == l->values && c.order == l->order && c.bytes == (l->bits == 8) &&
           c.halves == (l->block_groups > BLOCK_CHUNKS);
}

/* A narrow dot product takes 8-bit weights as two planes: their low nibbles, then the high ones. */
PORTABLE int planes(coding c) { return is_integer(c) && c.bytes && NARROW_DOT ? 2 : 1; }
PORTABLE int plane_factor(int plane) { return plane ? 16 : 1; }
PORTABLE int plane_steps(bool integer) { return integer ? CHUNK_COLS / 4 : CHUNK_COLS; }
PORTABLE int chunk_steps(coding c) { return planes(c) * plane_steps(is_integer(c)); }
PORTABLE int chunk_cells(coding c) { return c.bytes ? 2 : 1; }

/* A word is decoded in parts of at most four steps, since registers are few. */
PORTABLE int word_parts(coding c) { return c.bytes || is_integer(c) ? 1 : 2; }
PORTABLE int part_steps(coding c) { return chunk_steps(c) / chunk_cells(c) / 4 / word_parts(c); }

/* Which of its chunk's steps is number `i` of those that a part gives. */
PORTABLE int step_of(coding c, int cell, int word, int part, int i) {
    if (is_integer(c)) return c.bytes ? 4 * cell + word + i * plane_steps(true) : word + 4 * i;
    if (c.bytes) return 16 * cell + byte_column(c.order, word, i);
    if (c.halves) i = i / 2 + i % 2 * 2;
    return nibble_column(c.order, word, c.values == VALUES_TABLE ? 2 * i + part : 4 * part + i);
}

/* By how much an integer weight is too large when dot() meets it. */
PORTABLE int integer_excess(const layout *l) {
    return l->bits == 8 && SIGNED_DOT ? 0 : 1 << (l->bits - 1);
}

/* The chunks of a block that share their scales. With halves, a "group" is one chunk. */
PORTABLE int group_chunks(const layout *l) {
    return l->group && l->group < BLOCK_COLS ? (l->group + CHUNK_COLS - 1) / CHUNK_COLS
                                             : BLOCK_CHUNKS;
}

PORTABLE int chunk_group(const layout *l, int chunk) { return chunk >> group_chunks(l) / 2; }

/* The chunks that a dot product covers before it meets its group's scale. */
PORTABLE int dot_chunks(const layout *l) { return NARROW_DOT ? 1 : group_chunks(l); }

typedef struct decoder {
    words table[TABLE_VECTORS];
    const float *pairs;
    int bits;
} decoder;

PORTABLE decoder make_decoder(coding c, const product *p) {
    const layout *l = p->layout;
    const float *table = (const float *)(p->weight + l->table_at);
    decoder d = {.pairs = table, .bits = l->bits};
    if (c.values == VALUES_TABLE) {
        float entries[16];
        for (int i = 0; i < 16; i++) entries[i] = table[i & (l->table_floats - 1)];
        load_table(entries, d.table);
    }
    return d;
}

/* Room for the cells of a vector of rows, as far apart as in a block. */
typedef words nibble_buffer[BLOCK_CHUNKS][CELL_STRIDE / VECTOR_BYTES];

ROUTINE void widen_to_nibbles(int bits, const uint8_t *cells, nibble_buffer to) {
    EACH(i, 4) {
        const uint8_t *from = cells + i * sizeof(words);
        if (bits == 2) {
            EACH(chunk, BLOCK_CHUNKS)
                to[chunk][i] =
                    load_words(from + chunk / 2 * (int64_t)CELL_STRIDE) >> chunk % 2 * 2 &
                    0x33333333U;
            continue;
        }
        words last = {0};
        EACH(chunk, 3) {
            words stored = load_words(from + chunk * (int64_t)CELL_STRIDE);
            to[chunk][i] = stored & 0x77777777U;
            last |= (stored & 0x88888888U) >> (3 - chunk);
        }
        to[3][i] = last;
    }
}

/* The first cells of a block's rows from `first_row` on, with a code to a nibble or to a byte. */
PORTABLE const uint8_t *find_cells(coding c, const decoder *d, const uint8_t *block, int first_row,
                                   nibble_buffer buffer) {
    const uint8_t *cells = block + (int64_t)first_row * CELL_BYTES;
    if (c.bytes || is_integer(c) || __builtin_expect(d->bits == 4, 1)) return cells;
    widen_to_nibbles(d->bits, cells, buffer);
    return (const uint8_t *)buffer;
}

PORTABLE void load_chunk_cell(coding c, const uint8_t *cells, int64_t chunk, int cell,
                              words loaded[4]) {
    const uint8_t *from = cells + (chunk * chunk_cells(c) + cell) * CELL_STRIDE;
    if (c.values == VALUES_TABLE) load_indices(from, loaded);
    else load_cells(from, loaded);
}

/* The zero points of a vector of rows, or the middle code where the format has none. */
PORTABLE floats load_zeros(const layout *l, const uint8_t *block, int group, int first_row) {
    if (!l->has_zeros) return splat((float)(1 << (l->bits - 1)));
    return to_floats(load_u8(block + l->zeros_in_block + (int64_t)group * BLOCK_ROWS + first_row));
}

/* Read as if normal, a subnormal code gives f where its value is 2f - 2^-6. That is less than f
 * for just those codes. No fp32 subnormal arises. */
PORTABLE floats e4m3_value(words word, int i) {
    words top = word << (24 - 8 * i);
    floats as_normal = (floats)(((top >> 4) & 0x07F00000U) + (120U << 23));
    floats as_subnormal = multiply_add(as_normal, splat(2.0F), splat(-0x1p-6F));
    return (floats)((words)lesser_lanes(as_normal, as_subnormal) | (top & 0x80000000U));
}

/* The group scales of a vector of rows, or ones where scales go by row. */
PORTABLE floats load_scales(coding c, const layout *l, const uint8_t *block, int group, int half,
                            int first_row) {
    if (!l->group) return splat(1.0F);
    const uint8_t *scales = block + l->scales_in_block;
    if (c.values == VALUES_TABLE && (c.halves || has_byte_scales(l))) {
        if (c.halves) group = 2 * group + half;
        words four = load_words(scales + slot_in_block(DTYPE_U8, group & -4, first_row));
        if (c.halves) return e4m3_value(four, group % 4);
        words exponent = (four >> 8 * (group % 4) & 255) << 23;
        return (floats)(exponent | ((words)(exponent == 0) & 1U << 22));
    }
    if (l->scale_rows > 1) return splat(load_float(scales, l->scale_dtype, 0));
    return load_floats(scales, l->scale_dtype, group * BLOCK_ROWS + first_row);
}

/* A code at bit b of a mantissa, under the exponent of 2^(23 - b), makes the float 2^(23 - b) +
 * code. With the upper half of a word all ones, a single mask keeps both. */
PORTABLE void uniform_values(coding c, words word, int part, floats zeros, floats values[4]) {
    int width = c.bytes ? 8 : 4, in_half = 16 / width;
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

/* The part_steps() steps of one part of a word, before any scale. */
PORTABLE void decode_part(coding c, const decoder *d, words word, int part, floats zeros,
                          words steps[4]) {
    if (is_integer(c)) {
        if (!c.bytes || !SIGNED_DOT) word ^= c.bytes ? 0x80808080U : 0x88888888U;
        steps[0] = part_steps(c) == 1 ? word : word & 0x0F0F0F0FU;
        steps[1] = word >> 4 & 0x0F0F0F0FU;
        return;
    }
    floats values[4];
    if (c.values == VALUES_TABLE) look_up(d->table, word, part, values);
    else if (c.values == VALUES_PAIRS) pair_values(d, word, part, values);
    else if (c.values == VALUES_E4M3)
        EACH(i, 4) values[i] = e4m3_value(word, i);
    else uniform_values(c, word, part, zeros, values);
    EACH(i, 4) steps[i] = (words)values[c.halves ? i / 2 + i % 2 * 2 : i];
}

PORTABLE words multiply_step(bool integer, words sums, words step, words x) {
    if (integer) return in_register(dot(sums, step, x));
    return in_register((words)multiply_add((floats)step, (floats)x, (floats)sums));
}

PORTABLE const uint8_t *block_at(const product *p, int64_t row_block, int64_t col_block) {
    return p->weight + (row_block * p->layout->col_blocks + col_block) * p->layout->block_bytes;
}

#define LINE_BYTES 64

/* Weights that will be needed soon. Hardware would fetch them late, as a block is read with a
 * stride. They may lie past the weight's end, which a prefetch does not mind. */
typedef struct lookahead {
    uintptr_t at, end;
} lookahead;

PORTABLE void prefetch_lines(lookahead *ahead, int lines) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    EACH(i, lines) __builtin_prefetch((const void *)(ahead->at + i * LINE_BYTES));
    ahead->at += lines * LINE_BYTES;
}

PORTABLE void prefetch_some(lookahead *ahead, int lines) {
    if (ahead->at < ahead->end) prefetch_lines(ahead, lines);
}

PORTABLE void prefetch_rest(lookahead *ahead) {
    while (ahead->at < ahead->end) prefetch_lines(ahead, 1);
}

#endif
