/* What a product computes, and how, beyond Y = X * W^T + bias. Plans, winners, trees, sweeps and
 * the command all know an operation through this file alone. */
#ifndef NMM_CORE_OPERATION_H
#define NMM_CORE_OPERATION_H

#include "base/text.h"
#include "nibblemm.h"

/* A flag of nmm_plan_options that makes another operation. */
typedef struct feature {
    uint32_t flag;
    const char *name, *tag;    /* the second is for the names of files */
    const char *option, *help; /* of the command */
} feature;

#define ACTIVATION_FLAGS (NMM_RELU | NMM_RELU2 | NMM_SILU | NMM_GELU | NMM_GELU_TANH)
#define GATE_FLAGS (ACTIVATION_FLAGS | NMM_GATED)
#define QUANTIZE_X_FLAGS (NMM_QUANTIZE_X_INT8 | NMM_QUANTIZE_X_FP8)

/* NULL past the last. */
const feature *feature_at(int index);
uint32_t feature_flags(void);

typedef struct operation {
    uint32_t flags; /* of features */
} operation;

static inline bool operation_has(operation op, uint32_t flag) { return op.flags & flag; }
/* In how many ways the two differ. */
static inline int operations_apart(operation a, operation b) {
    return __builtin_popcount(a.flags ^ b.flags);
}
/* Each feature after a comma, as in ", overlap". */
void append_operation(text *t, operation op);

#endif
