/* Vectors of 32-bit lanes. A lane belongs to one row of the weight.
 *
 * The compiler's vector operators do most of the work. An instruction set's file defines the
 * constants below, includes this header, defines the functions declared here, and includes all.h.
 *
 *   LANES          in a vector
 *   PANEL_VECTORS  across a panel; the micro-kernel keeps six times as many sums in registers
 *   NARROW_DOT     dot() keeps 16-bit sums, which hold one chunk of 4-bit weights; see dot_depth()
 *   SIGNED_DOT     dot() reads weights as signed bytes
 *   SHUFFLES_BYTES shuffle_bytes() is one instruction; without that, weight jobs stay scalar
 *   VECTOR_REGISTER optional: the asm constraint of a vector register
 *   TABLE_VECTORS  that hold a table of 16 floats
 */
#ifndef NMM_CPU_KERNELS_LANES_H
#define NMM_CPU_KERNELS_LANES_H

#include "portable/layout.h"

#define VECTOR_BYTES (4 * LANES)
#define BLOCK_VECTORS (BLOCK_ROWS / LANES)

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t cell_bytes __attribute__((vector_size(CELL_BYTES)));

PORTABLE words load_words(const void *from) {
    words loaded;
    memcpy(&loaded, from, sizeof loaded);
    return loaded;
}

PORTABLE void store_words(void *to, words stored) { memcpy(to, &stored, sizeof stored); }

/* `a` where the mask is all ones, and `b` where it is zero. */
PORTABLE words select_lanes(words mask, words a, words b) { return (a & mask) | (b & ~mask); }

/* Left alone, compilers regroup sums and postpone their steps until the registers run out. */
PORTABLE words in_register(words sums) {
#ifdef VECTOR_REGISTER
    __asm__ volatile("" : "+" VECTOR_REGISTER(sums));
#endif
    return sums;
}

/* Hides where a pointer came from, so that offsets from it stay constants in their instructions. */
PORTABLE const uint8_t *opaque(const uint8_t *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Four bytes of memory, in every lane. */
PORTABLE words broadcast(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (words){0} + word;
}

/* Subtracting zero changes no float, so this compiles to a bare broadcast. */
PORTABLE floats splat(float value) { return value - (floats){0}; }
PORTABLE floats to_floats(words sums) { return __builtin_convertvector((integers)sums, floats); }

/* Reads the adjacent cells of LANES rows. Lane r of cell[w] is word w of row r. */
PORTABLE void load_cells(const uint8_t *from, words cell[4]);
/* Sixteen bytes of memory, in every four lanes. */
PORTABLE words broadcast_cell(const uint8_t *from);
/* LANES elements, each widened to a lane. */
PORTABLE words load_u8(const uint8_t *from);
PORTABLE words load_u16(const uint8_t *from);
PORTABLE floats load_f16(const uint8_t *from);
PORTABLE void store_f16(uint8_t *to, floats values);
/* Byte i is bytes[indices[i]]. An index is below 16, or it is 128 and gives zero. */
PORTABLE cell_bytes shuffle_bytes(cell_bytes bytes, cell_bytes indices);

/* a * b + c, fused where the CPU can. */
PORTABLE floats multiply_add(floats a, floats b, floats c);
/* As lesser(). */
PORTABLE floats lesser_lanes(floats a, floats b);

/* Adds the four products of each lane's weight bytes and signed x bytes to its sum. */
PORTABLE words dot(words sums, words weights, words x);
/* dot()'s sums as int32, times `factor`, which is 1 without NARROW_DOT. */
PORTABLE words widen_sums(words sums, int factor);

/* Puts a table in the form that look_up() reads. */
PORTABLE void load_table(const float entries[16], words table[TABLE_VECTORS]);
/* As load_cells(), but the bytes of each cell[w] may be in any order that look_up() undoes. */
PORTABLE void load_indices(const uint8_t *from, words cell[4]);
/* values[i] is the entry that the low or the high nibble of byte i of each row's word picks. */
PORTABLE void look_up(const words table[TABLE_VECTORS], words nibbles, int high, floats values[4]);
/* Each byte is the entry that its index, below 16, picks among the same 16 bytes of `table`. */
PORTABLE words look_up_bytes(words table, words indices);
/* The two floats of the pair that byte `byte` of each lane picks. */
PORTABLE void gather_pairs(const float *pairs, words indices, int byte, floats values[2]);

#endif
