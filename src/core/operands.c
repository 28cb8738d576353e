#include "core/operands.h"

int64_t axis_size(operand_axis a, const problem *p, int64_t m) {
    switch (a) {
    case AXIS_M: return m;
    case AXIS_N: return p->format.n;
    case AXIS_Y_COLS: return p->y_cols;
    case AXIS_X_SCALES: return x_scale_cols(&p->layout);
    case AXIS_EXPERTS: return larger(p->layout.experts, 1);
    default: return 1;
    }
}

bool needs_operand(const problem *p, int role) {
    const operand_rule *rule = &operand_rules[role];
    if (rule->occasion == WITH_X_CODES) return !dtype_is_float((int)p->x_dtype);
    if (rule->occasion == WITH_STACK) return p->layout.experts;
    return rule->occasion == WITH_FEATURE && operation_has(p->operation, rule->feature.flag);
}

bool takes_operand(const problem *p, int role) {
    occasion when = operand_rules[role].occasion;
    if (when == IF_SCALED_BY_ROWS) return !p->layout.group && !p->layout.experts;
    return when == IF_WANTED || needs_operand(p, role);
}

uint32_t operand_flags(void) {
    uint32_t flags = 0;
    EACH_ROLE(role) flags |= operand_rules[role].feature.flag;
    return flags;
}
