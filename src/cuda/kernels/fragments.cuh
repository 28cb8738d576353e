/* From a packed block in shared memory to the MMA's A fragments, through the decoder. */
#pragma once
#include "cuda/kernels/block.cuh"

/* With IS_SPARSE, a further row holds the places of the kept codes. */
typedef uint32_t half_fragments[HALF_STEPS + IS_SPARSE][4];
#define PLACES_IN(a) (a)[IS_SPARSE * HALF_STEPS][0]

#define HALF_CHUNKS (IS_SPARSE ? 1 : 2) /* that are stored */
/* A sparse MMA takes two steps. Where they differ in their scale, each runs it with half of A. */
#define SPLITS_MMA (IS_SPARSE && W_SCALE_IN_SUM && BLOCK_GROUPS == BLOCK_STEPS)
#define MMA_STEPS (IS_SPARSE && !SPLITS_MMA ? 2 : 1)
#define HAS_UPPER_BITS (BITS == 5 || BITS == 6)
#define ROUNDS_TO_INT8 (FOLDS && MMA_IS_INTEGER)
#define FOLDS_VALUES (FOLDS && !DECODES_TO_INT8)

INLINE chunk_codes widened(int chunk, uint32_t lower, uint32_t upper) {
    return {{widen_to_bytes(BITS, chunk, 0, lower, upper),
             widen_to_bytes(BITS, chunk, 1, lower, upper)}};
}

/* Of half `i` of a stored chunk. */
INLINE int group_in(int half, int chunk, int i) {
    return IS_SPARSE ? group_of(2 * half + i) : group_of(2 * half + chunk, i);
}

/* From ORDER_BYTES to ORDER_HALVES. Dense e4m3 leaves that to X, which would break up the quads. */
INLINE uint32_t for_16_bit_mma(uint32_t word) {
    int lane = lane_id(), first = lane - lane % 4 + lane % 4 / 2;
    return pick_bytes(__shfl_sync(ALL_LANES, word, first), __shfl_sync(ALL_LANES, word, first + 2),
                      lane % 2 ? 0x7362 : 0x5140);
}

/* words[cell][row], for the cells that hold half a block. */
INLINE void load_cells(const block_operands &b, int strip, int half, uint32_t words[4][2]) {
    uint32_t first = strip_block(b, strip) + b.lane.cell;
    int cells = BITS == 8 ? 2 * HALF_CHUNKS : BITS == 2 ? 1 : HALF_CHUNKS;
    uint32_t own = first + (BITS == 3 ? 0 : cells * half * CELL_STRIDE);
    if (cells == 1) load_2_matrices(words[0], own);
    else load_4_matrices(words[0], own);
    if (cells == 4) load_4_matrices(words[2], own + 2 * CELL_STRIDE);
    if (BITS == 3 && half == 1) load_2_matrices(words[2], first + 2 * CELL_STRIDE);
    if (HAS_UPPER_BITS) load_2_matrices(words[2], first + upper_cell(BITS, 2 * half) * CELL_STRIDE);
    EACH(i, IS_SPARSE && ORDER == ORDER_BYTES && MMA_IS_16_BIT ? 4 : 0)
        words[i / 2][i % 2] = for_16_bit_mma(words[i / 2][i % 2]);
}

/* codes[chunk][row], for the stored chunks of half a block. */
INLINE void load_codes(const block_operands &b, int strip, int half, chunk_codes codes[2][2]) {
    uint32_t words[4][2];
    load_cells(b, strip, half, words);
    EACH(chunk, HALF_CHUNKS)
        EACH(row, 2) {
            chunk_codes &c = codes[chunk][row];
            if (BITS == 2) c = {{words[0][row]}, 2 * chunk};
            else if (BITS == 8) c = {{words[2 * chunk][row], words[2 * chunk + 1][row]}};
            else if (HAS_UPPER_BITS)
                c = widened(2 * half + chunk, words[chunk][row], words[2][row]);
            else if (BITS == 4 || half == 0) c = {{words[chunk][row]}};
            else if (chunk == 0) c = {{words[2][row]}};
            else c = {{gather_spare_bits(words[0][row], words[1][row], words[2][row])}};
            EACH(i, 2) {
                uint32_t zero_at = ZEROS_IN_BLOCK + thread_slot(b, group_in(half, chunk, i), row);
                c.zeros[i] =
                    HAS_ZEROS ? shared[strip_block(b, strip, row) + zero_at] : 1 << (BITS - 1);
                c.scales[i] = b.scales[strip][group_in(half, chunk, i)];
            }
            c.row = row;
        }
}

/* The thread's share of the places of half a block. For an 8-bit MMA that is a chunk of one row.
 * For 16 bits it is half a chunk of both rows, and a selector names the threads of each chunk. */
INLINE uint32_t load_places(const block_operands &b, int strip, int half) {
    int own = lane_id() % 4;
    const uint8_t *at = shared + strip_block(b, strip) + BITS / 2 * CELL_STRIDE +
                        b.lane.row * CELL_BYTES + 8 * half;
    if (!MMA_IS_16_BIT) return *(const uint32_t *)(at + own % 2 * 8 * CELL_BYTES + own / 2 * 4);
    const uint16_t *halves = (const uint16_t *)at + own;
    return pick_bytes(halves[0], halves[8 * CELL_BYTES / 2], 0x5410);
}

#define SELECTS_PLACES (IS_SPARSE && MMA_IS_16_BIT)
INLINE int selector_of(int fragment) { return SELECTS_PLACES ? fragment : 0; }

INLINE uint32_t scale_pair(const block_operands &b, int strip, int group, int row, uint32_t pair) {
    uint32_t factor = repeat_half(b.scales[strip][group], row);
    if (HAS_OFFSETS) {
        pair = fma_pairs(DECODED_DTYPE, pair, factor, repeat_half(b.centres[strip][group], row));
        if (!ROUNDS_TO_INT8) return pair;
        factor = power_of_two_pair(0);
    }
    return ROUNDS_TO_INT8 ? fma_pairs(DTYPE_F16, pair, factor, HALF_SHIFTER)
                          : multiply_pairs(DECODED_DTYPE, pair, factor);
}

/* From four pairs to two words of bytes. ORDER_BYTES gives them in the order of the columns. The
 * others give a thread the columns of a 16-bit MMA, so X comes as CODES_FOR_FOLDING. */
INLINE void narrow_to_bytes(uint32_t values[4]) {
    bool in_order = ORDER == ORDER_BYTES;
    uint32_t words[2];
    EACH(i, 2) {
        uint32_t low = values[in_order ? i : 2 * i], high = values[in_order ? 2 + i : 2 * i + 1];
        words[i] = MMA_IS_INTEGER ? pick_bytes(low, high, in_order ? 0x6240 : 0x6420)
                                  : pairs_to_e4m3(low, high);
    }
    EACH(i, 2) values[i] = in_order && !MMA_IS_INTEGER ? pick_bytes(words[i], 0, 0x3120) : words[i];
}

INLINE void decode_half(const decoder &d, const block_operands &b, int strip, int half,
                        half_fragments a) {
    /* Past N a stage holds any bits, and an MMA is undefined unless its places ascend. */
    bool exists = TILE_BLOCKS == 1 || strip < b.strips;
    if (IS_SPARSE) PLACES_IN(a) = exists ? load_places(b, strip, half) : 0x44444444U;
    if (A_FROM_SMEM) { /* the MMA needs only their place */
        a[0][0] = strip_block(b, strip);
        return;
    }
    chunk_codes codes[2][2];
    load_codes(b, strip, half, codes);
    EACH(chunk, HALF_CHUNKS)
        EACH(row, 2) {
            uint32_t values[CHUNK_REGISTERS];
            decode_chunk(d, codes[chunk][row], values);
            EACH(i,
                 (W_SCALE_IN_OPERAND && !W_SCALE_IN_DECODER) || FOLDS_VALUES ? CHUNK_REGISTERS : 0)
                values[i] = scale_pair(b, strip, group_in(half, chunk, i / 2), row, values[i]);
            if (FOLDS_VALUES) narrow_to_bytes(values);
            EACH(i, HALF_STEPS) {
                int in_row = chunk * HALF_STEPS + i;
                a[SPLITS_MMA ? i : in_row / 2][in_row % 2 * 2 + row] = values[i];
                if (SPLITS_MMA) a[1 - i][i * 2 + row] = 0;
            }
        }
}
