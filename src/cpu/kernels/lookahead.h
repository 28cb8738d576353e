/* Weights that will be needed soon. Hardware would fetch them late, as a block is read with a
 * stride. They may lie past the weight's end, which a prefetch does not mind. */
#ifndef NMM_CPU_KERNELS_LOOKAHEAD_H
#define NMM_CPU_KERNELS_LOOKAHEAD_H

#include "portable/base.h"

#define LINE_BYTES 64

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
