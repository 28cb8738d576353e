/* Generated shapes, for a sweep that is to cover what models use and the gaps between. */
#include "base/random.h"
#include "core/problem.h"
#include "shapes/shapes.h"

/* Each layer gets one M between each two of these, as logarithms. Decoding counts for most. */
static const float m_edges[] = {-1, 1.5F, 4.6F, 7.3F, 10, 13.3F};

/* As logarithms. They keep a product under a millisecond on a GPU. */
#define GPU_MOST_WEIGHTS 29
#define GPU_MOST_WORK 37.5
#define CPU_MOST_WEIGHTS 24
#define CPU_MOST_WORK 30

/* A gated layer of a real model has halves of whole blocks. */
#define GATE_COLS (2L * BLOCK_ROWS)

/* Models favour sizes with few significant bits, so half the sizes have three at most. */
static int64_t random_size(generator *g, float low, float high) {
    float exponent = random_between(g, low, high);
    int64_t step = random_below(g, 2) ? 64 : larger((int64_t)1 << ((int)exponent - 2), 64);
    return exponent < 6 ? 32 : llround(exp2((double)exponent) / (double)step) * step;
}

void add_sample(shape_list *list, int count, int seed, bool for_gpu, bool for_gate) {
    generator g = {(uint64_t)seed};
    for (int wanted = list->count + count; list->count < wanted;) {
        bool narrow = !random_below(&g, 16);
        shape size = {.n = narrow ? random_size(&g, 5, 8) : random_size(&g, 8, 16)};
        if (for_gate) size.n = round_up(size.n, GATE_COLS);
        size.k = random_size(&g, 8, 14.9F);
        double weights = log2((double)(size.n * size.k));
        if (weights > (for_gpu ? GPU_MOST_WEIGHTS : CPU_MOST_WEIGHTS)) continue;
        float most_m = (float)((for_gpu ? GPU_MOST_WORK : CPU_MOST_WORK) - weights);
        for (int i = 1; i < COUNT_OF(m_edges) && list->count < wanted; i++) {
            float high = fminf(m_edges[i], most_m), low = fminf(m_edges[i - 1], high - 2);
            /* The library chooses for the largest M of a bucket. */
            size.m = m_bucket(llroundf(ceilf(exp2f(random_between(&g, low, high)))));
            add_shape(list, size);
        }
    }
}

/* As logarithms, of the rows that an expert gets in the mean. */
static const float expert_m_edges[] = {-5, -1.5F, 2, 4.5F, 7, 10};

void add_stack_sample(shape_list *list, int count, int seed, bool for_gpu, int most_experts) {
    generator g = {(uint64_t)seed};
    for (int wanted = list->count + count; list->count < wanted;) {
        shape size = {.experts = larger(most_experts >> random_below(&g, 6), 1)};
        size.n = round_up(random_size(&g, 8, 14.9F), GATE_COLS);
        size.k = random_size(&g, 8, 13.9F);
        double weights = log2((double)(size.n * size.k)), experts = log2((double)size.experts);
        if (weights + experts > 2 + (for_gpu ? GPU_MOST_WEIGHTS : CPU_MOST_WEIGHTS)) continue;
        float most_m = (float)((for_gpu ? GPU_MOST_WORK : CPU_MOST_WORK) - weights - experts);
        for (int i = 1; i < COUNT_OF(expert_m_edges) && list->count < wanted; i++) {
            float high = fminf(expert_m_edges[i], most_m),
                  low = fminf(expert_m_edges[i - 1], high - 2);
            size.m = m_bucket(llround(ceil(exp2(experts + random_between(&g, low, high)))));
            add_shape(list, size);
        }
    }
}
