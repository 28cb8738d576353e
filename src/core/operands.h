/* The operands of a product beside X, W and Y, each with its rules. The checks, the back ends, the
 * binding, the tuner and the tester all go by this table, so a new one needs only a row here, and
 * its arithmetic. */
#ifndef NMM_CORE_OPERANDS_H
#define NMM_CORE_OPERANDS_H

#include <stddef.h>

#include "core/problem.h"
#include "portable/gate.h"

/* What an operand's rows or columns follow. */
typedef enum operand_axis {
    AXIS_ONE,
    AXIS_M,
    AXIS_N,
    AXIS_Y_COLS,
    AXIS_X_SCALES,
    AXIS_EXPERTS
} operand_axis;

typedef enum occasion {
    IF_WANTED,         /* in any call; kernels look for it at run time */
    IF_SCALED_BY_ROWS, /* optional, in place of a weight's own: adjacent, and in their dtype */
    WITH_X_CODES,      /* there if X is codes, and only then */
    WITH_STACK,        /* there if the weight is a stack, and only then */
    WITH_FEATURE       /* there if the operation has `feature`, and only then */
} occasion;

/* Each is only read. */
typedef struct operand_rule {
    const char *name;
    operand_axis rows, cols;
    occasion occasion;
    bool may_be_y; /* the very same array; it overlaps Y in no other way */
    feature feature;
    size_t member;   /* its offset in nmm_call, if it has a place there */
    nmm_dtype dtype; /* its only one, with adjacent elements; none for any floating-point type */
} operand_rule;

static const operand_rule operand_rules[] = {
    [NMM_X_SCALES] = {"x_scales", AXIS_M, AXIS_X_SCALES, WITH_X_CODES,
                      .member = offsetof(nmm_call, x_scales)},
    [NMM_BIAS] = {"bias", AXIS_EXPERTS, AXIS_N, IF_WANTED, .member = offsetof(nmm_call, bias)},
    [NMM_ROW_SCALES] = {"row_scales", AXIS_ONE, AXIS_N, IF_SCALED_BY_ROWS,
                        .member = offsetof(nmm_call, row_scales)},
    [NMM_RESIDUAL] = {"residual", AXIS_M, AXIS_Y_COLS, WITH_FEATURE, .may_be_y = true,
                      .feature = {NMM_WITH_RESIDUAL, "residual", "residual", "--residual",
                                  "add a residual to Y"}},
    [NMM_ENDS] = {"ends", AXIS_ONE, AXIS_EXPERTS, WITH_STACK, .dtype = NMM_I32},
};

/* The length of an array that roles index. */
#define ROLES COUNT_OF(operand_rules)
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument
#define EACH_ROLE(role) for (int role = NMM_ROLE_NONE + 1; role < ROLES; role++)

int64_t axis_size(operand_axis a, const problem *p, int64_t m);
/* Whether a call must bring the operand, and whether it may. */
bool needs_operand(const problem *p, int role);
bool takes_operand(const problem *p, int role);

/* The flags of the features that bring an operand. */
uint32_t operand_flags(void);

/* A mixture writes `ends` just before its first product, and never reads a row that no expert has,
 * so those need no zeros. */
typedef enum product_place { ON_ITS_OWN, FIRST_OF_MIXTURE, SECOND_OF_MIXTURE } product_place;

/* The checked operands of one product, with at least one row. */
typedef struct operands {
    const uint8_t *weight;
    view x, y;
    view by_role[ROLES]; /* with no data where it is absent */
    product_place place;
    const gate_terms *gate; /* NULL, except in a mixture of experts */
    uint8_t *workspace;
    void *stream;
} operands;

/* The adjacent scales of the weight's rows, in a layout that has them. */
static inline view row_scales_of(const operands *o, const layout *l) {
    if (o->by_role[NMM_ROW_SCALES].data) return o->by_role[NMM_ROW_SCALES];
    return (view){.data = (void *)(o->weight + l->row_scales_at),
                  .dtype = l->row_scale_dtype,
                  .rows = 1,
                  .cols = l->n,
                  .row_stride = l->n,
                  .col_stride = 1};
}

#endif
