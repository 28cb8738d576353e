#include "core/operation.h"

#include "core/operands.h"

/* One that brings an operand stands in the table of operands. */
static const feature features[] = {
    {NMM_FAST_ACCUMULATION, "fast accumulation", "fast", "--fast-accumulation",
     "keep fp8 sums in the tensor core"},
    {NMM_OVERLAP, "overlap", "overlap", "--overlap", "let launches overlap (NMM_OVERLAP)"},
    {NMM_BATCH_INVARIANT, "batch invariant", "invariant", "--batch-invariant",
     "give a row the same bits in any batch"},
    {NMM_RELU, "relu", "relu", "--relu", "apply ReLU"},
    {NMM_RELU2, "relu2", "relu2", "--relu2", "apply the square of ReLU"},
    {NMM_SILU, "silu", "silu", "--silu", "apply SiLU"},
    {NMM_GELU, "gelu", "gelu", "--gelu", "apply GELU"},
    {NMM_GELU_TANH, "gelu_tanh", "gelu_tanh", "--gelu-tanh", "apply GELU's tanh form"},
    {NMM_GATED, "gated", "gated", "--gated", "multiply the first half of N by the second"},
    {NMM_QUANTIZE_X_INT8, "int8 x", "int8_x", "--int8-x", "quantize X to int8 (quantize_x)"},
    {NMM_QUANTIZE_X_FP8, "fp8 x", "fp8_x", "--fp8-x", "quantize X to e4m3 (quantize_x)"},
};

const feature *feature_at(int index) {
    if (index < COUNT_OF(features)) return &features[index];
    index -= COUNT_OF(features);
    EACH_ROLE(role)
        if (operand_rules[role].feature.flag && index-- == 0) return &operand_rules[role].feature;
    return NULL;
}

uint32_t feature_flags(void) {
    uint32_t flags = 0;
    for (int i = 0; feature_at(i); i++) flags |= feature_at(i)->flag;
    return flags;
}

void append_operation(text *t, operation op) {
    for (int i = 0; feature_at(i); i++)
        if (operation_has(op, feature_at(i)->flag)) append(t, ", %s", feature_at(i)->name);
}
