/* NMM_BATCH_INVARIANT, for floats. The streaming kernel deals a group's steps to ORDER_CHAINS
 * chains by turns, and then scales each chain's sum and adds it to the total. A panel does just the
 * same. Its steps, and the values of X that meet it, lie chain by chain within each group. */
#ifndef NMM_CPU_KERNELS_FIXED_ORDER_H
#define NMM_CPU_KERNELS_FIXED_ORDER_H

#include "cpu/kernels/decode.h"

#define CHAIN_STEPS (CHUNK_COLS / ORDER_CHAINS) /* of a chunk */

/* Where, among a block's, stands the step that a chunk gives as its number `taken`. A group has
 * `run` chunks. */
PORTABLE int chained_step(int run, int chunk, int taken) {
    int in_group = chunk & (run - 1);
    return (chunk - in_group) * CHUNK_COLS + (taken % ORDER_CHAINS * run + in_group) * CHAIN_STEPS +
           taken / ORDER_CHAINS;
}

PORTABLE void chain_values(coding c, int run, const float *restrict from, float *restrict to) {
    for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++, from += CHUNK_COLS) {
        int taken = 0;
        EACH(cell, chunk_cells(c))
            EACH(word, 4)
                EACH(part, word_parts(c))
                    EACH(i, part_steps(c))
                        to[chained_step(run, chunk, taken++)] =
                            from[step_of(c, cell, word, part, i)];
    }
}

ROUTINE void chain_strip(const layout *l, float_strip *strip) {
    float_strip by_column = *strip;
    coding c = coding_of(l);
#define CHAIN_IF_CODED(name, ...)                                                                  \
    if (same_coding((coding){__VA_ARGS__}, c))                                                     \
        chain_values((coding){__VA_ARGS__}, group_chunks(l), by_column.values, strip->values);
    EACH_FLOAT_CODING(CHAIN_IF_CODED)
}

#endif
