/* The rules for the operands of a product. */
#include <inttypes.h>

#include "core/check.h"

static nmm_status check_planned_weight(nmm_context *context, const problem *p,
                                       const nmm_weight *weight) {
    CHECK_GIVEN(weight);
    CHECK_RESERVED("weight", weight);
    CHECK_RESERVED("format", &weight->format);
    if (formats_equal(&weight->format, &p->format))
        return check_bytes(context, "weight", weight->data, weight->bytes,
                           (size_t)stack_bytes(&p->layout));
    char scheme[NMM_NAME_BYTES];
    format_name(&p->format, scheme);
    return REFUSE("weight: its format is not the plan's, which is %s [%" PRId64 ", %" PRId64
                  "] with %s scales",
                  scheme, p->format.n, p->format.k, dtype_name(p->format.scale_dtype));
}

static nmm_status check_list(const nmm_call *call) {
    if (call->operand_count < 0 || call->operand_count > MAX_LISTED_OPERANDS)
        return REFUSE("operand_count: it is %" PRId64 "; it must be from 0 to %d",
                      call->operand_count, MAX_LISTED_OPERANDS);
    if (call->operand_count && !call->operands) return REFUSE("operands is NULL");
    for (int i = 0; i < call->operand_count; i++) {
        int role = (int)call->operands[i].role;
        if (role <= NMM_ROLE_NONE || role >= ROLES)
            return REFUSE("operands[%d]: the role is %d; nibblemm %s knows 1 to %d", i, role,
                          nmm_version(), ROLES - 1);
    }
    return NMM_OK;
}

/* From the call's members and its list. One that is in neither gets an absent array. */
static nmm_status find_operands(const nmm_call *call, const nmm_array *given[ROLES]) {
    static const nmm_array absent;
    TRY(check_list(call));
    EACH_ROLE(role) {
        size_t member = operand_rules[role].member;
        given[role] = member ? (const nmm_array *)((const char *)call + member) : &absent;
    }
    for (int i = 0; i < call->operand_count; i++) {
        const nmm_operand *listed = &call->operands[i];
        if (!given[listed->role]->data) given[listed->role] = &listed->array;
        else if (listed->array.data)
            return REFUSE("%s: it is given twice", operand_rules[listed->role].name);
    }
    return NMM_OK;
}

nmm_status add_operand_flags(const nmm_call *call, uint32_t *flags) {
    TRY(check_list(call));
    for (int i = 0; i < call->operand_count; i++)
        if (call->operands[i].array.data)
            *flags |= operand_rules[call->operands[i].role].feature.flag;
    return NMM_OK;
}

static nmm_status refuse_unwanted(const problem *p, const operand_rule *rule) {
    if (rule->occasion == WITH_X_CODES)
        return REFUSE("%s: they go with codes, but x is %s", rule->name, dtype_name(p->x_dtype));
    if (rule->occasion == WITH_STACK)
        return REFUSE("%s: they go with a stack, but the weight is none", rule->name);
    if (rule->occasion == IF_SCALED_BY_ROWS && p->layout.experts)
        return REFUSE("%s: a product with a stack takes none", rule->name);
    if (rule->occasion == IF_SCALED_BY_ROWS)
        return REFUSE("%s: the weight has a scale for each group, not each row", rule->name);
    return REFUSE("%s: the plan was made without its flag, 0x%x", rule->name, rule->feature.flag);
}

static nmm_status check_operand(nmm_context *context, const problem *p, int role,
                                const nmm_array *given, operands *o) {
    const operand_rule *rule = &operand_rules[role];
    if (!given->data && !needs_operand(p, role)) return NMM_OK;
    if (!given->data && rule->occasion == WITH_STACK)
        return REFUSE(
            "%s is missing: the weight is a stack of experts, which takes a grouped product",
            rule->name);
    if (!takes_operand(p, role)) return refuse_unwanted(p, rule);
    nmm_dtype only = rule->occasion == IF_SCALED_BY_ROWS ? p->format.scale_dtype : rule->dtype;
    array_rule must = {rule->name, only ? DTYPE_SET(only) : FLOAT_DTYPES,
                       .rows = axis_size(rule->rows, p, o->x.rows),
                       .cols = axis_size(rule->cols, p, o->x.rows)};
    must.vector = (rule->rows != AXIS_M && must.rows == 1) || must.cols == 1;
    view *v = &o->by_role[role];
    TRY(check_array(context, given, must, v));
    if (!only || v->col_stride == 1) return NMM_OK;
    return REFUSE("%s: the stride is %" PRId64 "; they must be adjacent", rule->name,
                  v->col_stride);
}

static bool is_same_array(const view *a, const view *b) {
    return a->data == b->data && a->dtype == b->dtype && a->row_stride == b->row_stride &&
           a->col_stride == b->col_stride;
}

static nmm_status check_apart_from_inputs(const char *name, const view *output, const problem *p,
                                          const operands *o) {
    view weight = packed_view(o->weight, &p->layout);
    TRY(check_apart(name, output, "weight", &weight));
    TRY(check_apart(name, output, "x", &o->x));
    EACH_ROLE(role) {
        const view *input = &o->by_role[role];
        if (!operand_rules[role].may_be_y || !is_same_array(input, &o->y))
            TRY(check_apart(name, output, operand_rules[role].name, input));
    }
    return NMM_OK;
}

nmm_status check_call(nmm_context *context, const problem *p, const nmm_call *call, operands *o) {
    CHECK_RESERVED("call", call);
    TRY(check_planned_weight(context, p, call->weight));
    int64_t m = call->x.rows;
    TRY(check_m("x", m, p->format.n));
    *o = (operands){.weight = call->weight->data, .stream = call->stream};
    array_rule x = {"x", DTYPE_SET(p->x_dtype), .rows = m, .cols = p->format.k};
    TRY(check_array(context, &call->x, x, &o->x));
    if (m && p->aligned_x && !view_is_aligned(&o->x))
        return REFUSE("x: NMM_ALIGNED_X promised adjacent columns and rows aligned to 16 bytes");
    const nmm_array *given[ROLES];
    TRY(find_operands(call, given));
    EACH_ROLE(role) TRY(check_operand(context, p, role, given[role], o));
    array_rule y = {"y", DTYPE_SET(p->y_dtype), m, p->y_cols, .output = true};
    TRY(check_array(context, &call->y, y, &o->y));
    return check_apart_from_inputs("y", &o->y, p, o);
}

nmm_status check_workspace(nmm_context *context, const problem *p, const nmm_call *call,
                           size_t needed, operands *o) {
    if (!needed) return NMM_OK;
    TRY(check_bytes(context, "workspace", call->workspace, call->workspace_bytes, needed));
    o->workspace = call->workspace;
    view workspace = dense_view(o->workspace, NMM_U8, 1, (int64_t)needed);
    TRY(check_apart_from_inputs("workspace", &workspace, p, o));
    return check_apart("workspace", &workspace, "y", &o->y);
}
