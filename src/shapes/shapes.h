/* Lists of shapes: built in, typed on the command line, or read from a file. */
#ifndef NMM_SHAPES_SHAPES_H
#define NMM_SHAPES_SHAPES_H

#include <stdio.h>

#include "base/error.h"
#include "portable/base.h"
#include "support/shape.h"
#include "support/temporary.h"

/* In the order first seen, with no duplicates. It grows in temporary memory. */
typedef struct shape_list {
    shape *items;
    int count, capacity;
    int *slots; /* a hash table of places in `items`, counted from 1 */
} shape_list;

void add_shape(shape_list *list, shape s);
/* Reads rows of M, N and K as people type them. `source` names the text in messages. */
nmm_status parse_shapes(const char *source, const char *text, shape_list *list);
/* "llm", "diffusion", "moe", a file's path, or "-" for standard input. */
nmm_status load_shapes(const char *name, shape_list *list);

#define MAX_SAMPLE 20000
/* Shapes spread evenly in the logarithms of M, N and K. A shorter sample is the start of a longer
 * one. Those for a CPU are smaller. */
void add_sample(shape_list *list, int count, int seed, bool for_gpu, bool for_gate);
/* The same for stacks of up to `most_experts`. */
void add_stack_sample(shape_list *list, int count, int seed, bool for_gpu, int most_experts);

#endif
