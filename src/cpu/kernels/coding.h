/* The kinds of codes that kernels are specialized for, and how each falls into steps. A step is a
 * vector that meets one word of X in a multiplication: a column of floats, or four of bytes. */
#ifndef NMM_CPU_KERNELS_CODING_H
#define NMM_CPU_KERNELS_CODING_H

#include "cpu/kernel_set.h"
#include "cpu/kernels/floats.h"

/* In a kernel it is always a constant, so that tests of it cost nothing. */
typedef struct coding {
    int values, order;
    int bits;     /* as decoded: 2 and 3 are first widened to 4, and for floats 5 and 6 to 8 */
    bool halves;  /* each half of a chunk has its own scale; their steps come by turns */
    bool integer; /* steps are bytes */
    bool zeros;   /* an integer's step includes its zero point */
} coding;

// clang-format off
/* Each applies a macro to the name and the members of every coding that a product can have. */
#define EACH_FLOAT_CODING(apply) \
    apply(uniform4, VALUES_UNIFORM, ORDER_HALVES, 4) \
    apply(uniform8, VALUES_UNIFORM, ORDER_HALVES, 8) \
    apply(uniform8_halves, VALUES_UNIFORM, ORDER_HALVES, 8, .halves = true) \
    apply(fp8, VALUES_E4M3, ORDER_BYTES, 8) \
    apply(fp8a16, VALUES_E4M3, ORDER_HALVES, 8) \
    apply(table, VALUES_TABLE, ORDER_PAIRS, 4) \
    apply(table_halves, VALUES_TABLE, ORDER_PAIRS, 4, .halves = true) \
    apply(pairs, VALUES_PAIRS, ORDER_PAIRS, 4)
#define EACH_CODING(apply) \
    EACH_FLOAT_CODING(apply) \
    apply(int4, VALUES_UNIFORM, ORDER_BYTES, 4, .integer = true) \
    apply(int8, VALUES_UNIFORM, ORDER_BYTES, 8, .integer = true) \
    apply(uint4, VALUES_UNIFORM, ORDER_HALVES, 4, .integer = true) \
    apply(uint4_zeros, VALUES_UNIFORM, ORDER_HALVES, 4, .integer = true, .zeros = true) \
    apply(uint5, VALUES_UNIFORM, ORDER_HALVES, 5, .integer = true) \
    apply(uint6_halves, VALUES_UNIFORM, ORDER_HALVES, 6, .integer = true, .halves = true) \
    apply(int_table, VALUES_TABLE, ORDER_PAIRS, 4, .integer = true) \
    apply(int_table_halves, VALUES_TABLE, ORDER_PAIRS, 4, .integer = true, .halves = true)
// clang-format on

/* Codes that are stored for integer products, under an fp8 X. They borrow the coding of w4a16:
 * widening undoes their flip, and X's columns change places to meet them. */
PORTABLE bool borrows_coding(const layout *l) { return stored_flip(l) && !multiplies_integers(l); }

PORTABLE coding coding_of(const layout *l) {
    bool integer = multiplies_integers(l);
    int wide = integer ? l->bits : 8;
    return (coding){.values = l->values,
                    .order = borrows_coding(l) ? ORDER_HALVES : l->order,
                    .bits = decodes_bytes(l->bits) ? wide : 4,
                    .halves = has_halves(l),
                    .integer = integer,
                    .zeros = integer && l->has_zeros};
}

PORTABLE bool same_coding(coding a, coding b) {
    return a.values == b.values && a.order == b.order && a.bits == b.bits && a.halves == b.halves &&
           a.integer == b.integer && a.zeros == b.zeros;
}

/* A narrow dot product takes 8-bit weights as two planes: their low nibbles, then the high ones. */
PORTABLE int planes(coding c) { return c.integer && c.bits == 8 && NARROW_DOT ? 2 : 1; }
PORTABLE int plane_factor(int plane) { return plane ? 16 : 1; }
PORTABLE int plane_steps(bool integer) { return integer ? CHUNK_COLS / 4 : CHUNK_COLS; }
PORTABLE int chunk_steps(coding c) { return planes(c) * plane_steps(c.integer); }
PORTABLE int chunk_cells(coding c) { return c.bits == 8 ? 2 : 1; }

/* A word is decoded in parts of at most four steps, since registers are few. */
PORTABLE int word_parts(coding c) { return c.bits == 8 || c.integer ? 1 : 2; }
PORTABLE int part_steps(coding c) { return chunk_steps(c) / chunk_cells(c) / 4 / word_parts(c); }

/* Of four values, the first two lie in a chunk's first half. This is the one that comes `i`th. */
PORTABLE int by_turns(int i) { return i / 2 + i % 2 * 2; }

/* Which of its chunk's steps is number `i` of those that a part gives. */
PORTABLE int step_of(coding c, int cell, int word, int part, int i) {
    if (c.integer) return c.bits == 8 ? 4 * cell + word + i * plane_steps(true) : word + 4 * i;
    if (c.halves) i = by_turns(i);
    if (c.bits == 8 && c.halves) return i / 2 * 16 + byte_column(c.order, word, 2 * cell + i % 2);
    if (c.bits == 8) return 16 * cell + byte_column(c.order, word, i);
    return nibble_column(c.order, word, c.values == VALUES_TABLE ? 2 * i + part : 4 * part + i);
}

/* The chunks of a block that share their scales. With halves, a "group" is one chunk. */
PORTABLE int group_chunks(const layout *l) {
    return l->group && l->group < BLOCK_COLS ? (l->group + CHUNK_COLS - 1) / CHUNK_COLS
                                             : BLOCK_CHUNKS;
}

PORTABLE int chunk_group(const layout *l, int chunk) { return chunk >> group_chunks(l) / 2; }

/* ---- Integers ---- */

/* The largest magnitude in a table of integers. Two products of 7 bits still fit a narrow sum. */
#define TABLE_REACH (NARROW_DOT ? 63 : 127)
#define TABLE_EXCESS (SIGNED_DOT ? 0 : TABLE_REACH)

/* By how much an integer weight is too large when dot() meets it. */
PORTABLE int integer_excess(const layout *l) {
    if (l->values == VALUES_TABLE) return TABLE_EXCESS;
    if (l->has_zeros) return (1 << l->bits) - 1;
    return l->has_offsets || (l->bits == 8 && SIGNED_DOT) ? 0 : 1 << (l->bits - 1);
}

#define MAX_DEPTH 2

/* The steps after which narrow sums must be widened; 0 if they last for a chunk, or are wide. */
PORTABLE int dot_depth(coding c) {
    if (!NARROW_DOT) return 0;
    if (c.values == VALUES_TABLE) return 1;
    return c.zeros || c.bits == 5 || c.bits == 6 ? 2 : 0;
}

/* The chunks that a dot product covers before it meets its group's scale. */
PORTABLE int dot_chunks(coding c, const layout *l) {
    return c.halves || (NARROW_DOT && !dot_depth(c)) ? 1 : group_chunks(l);
}

/* The steps that add_dots() takes at once. */
PORTABLE int dot_steps(int depth) { return depth ? depth : 1; }

/* Adds the products of `depth` steps to int32 sums, or at depth 0 those of one to dot()'s own. */
PORTABLE words add_dots(int depth, words sums, const words *steps, const words *x) {
    if (!depth) return in_register(dot(sums, steps[0], x[0]));
    words narrow = {0};
    EACH(i, depth) narrow = dot(narrow, steps[i], x[i]);
    return in_register(sums + widen_sums(narrow, 1));
}

/* add_dots()'s sums, before and after. Narrow ones cannot start from their correction, and VNNI's
 * start faster from zero. */
PORTABLE words start_sums(int depth, const int32_t *correction) {
    return depth ? broadcast(correction) : (words){0};
}

PORTABLE floats end_sums(int depth, words sums, const int32_t *correction) {
    return to_floats(depth ? sums : widen_sums(sums, 1) + broadcast(correction));
}

#endif
