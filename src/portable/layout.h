/* The packed layout of a weight. docs/architecture.md gives the reasons for it.
 *
 *   weight  blocks[ceil(N / 64)][ceil(K / 128)], row scales, max_scales, table, x_scale, perm
 *   block   cells[bits][64 rows], scales[groups][64 rows], zeros or offsets[groups][64 rows],
 *           super-scales[1 or 2][64 rows]
 *   cell    16 bytes of one row: four 32-bit words, one for each thread that holds the row
 *
 * A row of a block is four chunks of 32 codes. At 8 bits a chunk is two cells. At 4 bits it is one,
 * a code to a nibble. At 2 bits, cell c holds chunk 2c in bits 0-1 of its nibbles and chunk 2c + 1
 * in bits 2-3. At 3 bits, cell c holds chunk c in bits 0-2, and bit c of chunk 3 in bit 3.
 * At 5 and 6 bits, four cells hold the low nibbles, and the others the rest: see widen_to_bytes().
 * A sparse row holds its 64 kept codes as two chunks, and then a cell of their places: see
 * sparse.h. Scales of one byte lie as [groups / 4][64 rows][4], so that a word holds four of a row.
 * All padding is zero bits, but a row's last e8m0 scale repeats, since CPUs are slow with 2^-127.
 */
#ifndef NMM_PORTABLE_LAYOUT_H
#define NMM_PORTABLE_LAYOUT_H

#include "portable/numbers.h"

#define PACKED_VERSION 4

#define MAX_EXPERTS 1024

#define BLOCK_ROWS 64
#define BLOCK_COLS 128
#define CHUNK_COLS 32
#define BLOCK_CHUNKS (BLOCK_COLS / CHUNK_COLS)
#define SCALE_BLOCK 128 /* the side of the square under one scale, where rows share scales */
#define CELL_BYTES 16
#define CELL_STRIDE (BLOCK_ROWS * CELL_BYTES) /* from one cell of a row to its next */

/* What a code stands for. */
#define VALUES_UNIFORM 0 /* itself, less a zero point */
#define VALUES_E4M3 1
#define VALUES_TABLE 2
#define VALUES_PAIRS 3 /* two adjacent codes pick a pair, the even one as the high part */

/* The order of the codes in a cell: the one that its decoder turns into MMA fragments fastest. */
#define ORDER_BYTES 0  /* for 8-bit MMAs; uniform codes are stored as two's complement */
#define ORDER_HALVES 1 /* for 16-bit MMAs: adjacent columns lie 16 bits apart */
#define ORDER_PAIRS 2  /* for 16-bit MMAs, by table: adjacent columns share a byte */

typedef struct layout {
    int64_t n, k;
    int64_t row_blocks, col_blocks;
    int64_t groups; /* scales in a row of the plain form */
    /* Byte offsets. Row scales cover whole blocks of rows, and keep their dtype. */
    int64_t row_scales_at, max_scales_at, table_at, x_scale_at;
    int64_t by_column_at, bytes; /* a word for each column: the permutation, or the smoothing */
    int bits, values, order;
    int is_sparse;
    int table_floats; /* 0 without a table */
    int is_e2m1;      /* the table holds that type, so a quantizer rounds as floating point does */
    int scales_in_block, zeros_in_block, super_scales_in_block, block_bytes;
    /* W's scales. */
    int scale_dtype;
    int group;          /* columns that share a scale; 0 for the whole row */
    int scale_rows;     /* rows that share a scale: 1, or 128, when a block holds a single scale */
    int block_groups;   /* scales in a row of a block; a group of 256 stands in both its blocks */
    int has_zeros;      /* with one zero a row, each block repeats it */
    int has_offsets;    /* in the place of zeros, stored as scales are; taken off after the scale */
    int super_scales;   /* fp16 factors in a row of a block: of its scales, then of its offsets */
    int has_row_scales; /* in place of groups, or as a second factor */
    int row_scale_dtype;
    /* X's scales. */
    int x_codes; /* the dtype that X is quantized to; 0 if it is not, and then it has no scales */
    int x_group; /* columns that share a scale; 0 for the whole row */
    int by_quantize_x; /* x_codes is a product's choice, and says nothing about the bytes */
    int experts; /* of a stack, which is that many such layouts in a row; 0 for a lone weight */
} layout;

PORTABLE int64_t stack_bytes(const layout *l) { return larger(l->experts, 1) * l->bytes; }

/* A GPU multiplies group scales into narrow operands, and to keep those in range it must know each
 * row's largest. So the weight holds that as a bf16, raised where zeros or offsets reach further.
 */
PORTABLE bool has_max_scales(const layout *l) {
    return (l->group || l->has_zeros) && l->scale_rows == 1;
}

/* Whether a chunk is decoded from two cells of bytes, and not from one of nibbles. */
PORTABLE bool decodes_bytes(int bits) { return bits > 4; }
PORTABLE int code_cells(const layout *l) { return l->is_sparse ? l->bits / 2 : l->bits; }
/* No quantizer makes GGUF's own types. */
PORTABLE bool has_quantizer(const layout *l) { return !l->has_offsets && !l->super_scales; }

PORTABLE bool has_two_scales(const layout *l) { return l->group && l->has_row_scales; }
PORTABLE bool has_byte_scales(const layout *l) { return dtype_bits(l->scale_dtype) == 8; }

/* The column, in its chunk, of nibble `nibble` of word `word`. */
PORTABLE int nibble_column(int order, int word, int nibble) {
    if (order == ORDER_BYTES) return 4 * word + nibble / 2 + nibble % 2 * 16;
    if (order == ORDER_HALVES) return 2 * word + nibble % 4 * 8 + nibble / 4;
    return 2 * word + nibble / 2 * 8 + nibble % 2;
}

/* The column, among its cell's 16, of byte `byte` of word `word`, at 8 bits. */
PORTABLE int byte_column(int order, int word, int byte) {
    return order == ORDER_BYTES ? 4 * word + byte : 2 * word + byte % 2 * 8 + byte / 2;
}

/* What a code is XORed with when it is stored. */
PORTABLE int stored_flip(const layout *l) {
    return l->order == ORDER_BYTES && l->values == VALUES_UNIFORM ? 1 << (l->bits - 1) : 0;
}

/* The word of chunk 3, from the words of the three cells of a 3-bit row. Bit 3 of each nibble of
 * the result is arbitrary. */
PORTABLE uint32_t gather_spare_bits(uint32_t first, uint32_t second, uint32_t third) {
    uint32_t low = (first >> 3 & 0x11111111U) | (second >> 2 & ~0x11111111U);
    return (low & 0x33333333U) | (third >> 1 & ~0x33333333U);
}

/* At 5 or 6 bits, the upper bits of a chunk's codes lie in this cell, from this bit of each nibble.
 */
PORTABLE int upper_cell(int bits, int chunk) { return BLOCK_CHUNKS + chunk * (bits - 4) / 4; }
PORTABLE int upper_bit(int bits, int chunk) { return chunk * (bits - 4) % 4; }

/* A word of such a chunk as it would lie at 8 bits. Its first half is in the low nibbles. */
PORTABLE uint32_t widen_to_bytes(int bits, int chunk, int half, uint32_t lower, uint32_t upper) {
    int up = 4 - 4 * half - upper_bit(bits, chunk);
    uint32_t moved = up < 0 ? upper >> -up : upper << up;
    return (lower >> 4 * half & 0x0F0F0F0FU) | (moved & ((1U << (bits - 4)) - 1) * 0x10101010U);
}

/* Where the scale of (row, col) stands in the plain form. */
PORTABLE int64_t scale_row(const layout *l, int64_t row) {
    return l->scale_rows > 1 ? row / SCALE_BLOCK : row;
}

PORTABLE int64_t scale_col(const layout *l, int64_t col) {
    return l->group ? (int)col / l->group : 0;
}

/* The offset of the block that holds (row, col). */
PORTABLE int64_t block_offset(const layout *l, int64_t row, int64_t col) {
    return (row / BLOCK_ROWS * l->col_blocks + col / BLOCK_COLS) * l->block_bytes;
}

/* The offset of a row's first cell in the block that holds (row, col). */
PORTABLE int64_t cells_offset(const layout *l, int64_t row, int64_t col) {
    return block_offset(l, row, col) + row % BLOCK_ROWS * CELL_BYTES;
}

/* Where a block keeps the scale and the zero of one of its groups, in one of its rows. */
PORTABLE int slot_in_block(int scale_dtype, int group, int row) {
    if (dtype_bits(scale_dtype) == 8) return (group / 4 * BLOCK_ROWS + row) * 4 + group % 4;
    return group * BLOCK_ROWS + row;
}

/* The same for (row, col) of the weight. */
PORTABLE int group_slot(const layout *l, int64_t row, int64_t col) {
    if (l->scale_rows > 1) return 0;
    int group = (int)(col % BLOCK_COLS) * l->block_groups / BLOCK_COLS;
    return slot_in_block(l->scale_dtype, group, (int)(row % BLOCK_ROWS));
}

PORTABLE int64_t scale_offset(const layout *l, int64_t row, int64_t col) {
    int64_t size = dtype_bits(l->scale_dtype) / 8;
    if (!l->group) return l->row_scales_at + row * size;
    return block_offset(l, row, col) + l->scales_in_block + group_slot(l, row, col) * size;
}

PORTABLE int64_t zero_offset(const layout *l, int64_t row, int64_t col) {
    int64_t size = l->has_offsets ? dtype_bits(l->scale_dtype) / 8 : 1;
    return block_offset(l, row, col) + l->zeros_in_block + group_slot(l, row, col) * size;
}

PORTABLE int64_t super_scale_offset(const layout *l, int64_t row, int64_t col, int index) {
    int64_t slot = slot_in_block(DTYPE_F16, index, (int)(row % BLOCK_ROWS));
    return block_offset(l, row, col) + l->super_scales_in_block + 2 * slot;
}

#endif
