/* A product with a bad operand says which, and why, and writes nothing. */
#include "harness.h"

/* Runs the fixture's call with one change, through a plan and without one. */
#define assert_call_refused(change, operand, rule)                                                 \
    do {                                                                                           \
        nmm_weight weight = f->weight;                                                             \
        nmm_call call = f->call;                                                                   \
        call.weight = &weight;                                                                     \
        (change);                                                                                  \
        assert_refused(nmm_plan_run(plan, &call), operand, rule);                                  \
        assert_refused(nmm_linear(under_test.device, &call, NULL), operand, rule);                 \
        assert_untouched(f->call.y);                                                               \
    } while (0)

/* Also gives the fixture's call a workspace. */
static nmm_plan *plan_for(fixture *f, uint32_t flags) {
    nmm_problem wanted = problem_of(f);
    nmm_plan *plan;
    nmm_plan_info info;
    assert_ok(
        nmm_plan_create(under_test.device, &wanted, &(nmm_plan_options){.flags = flags}, &plan));
    assert_ok(nmm_plan_describe(plan, f->p.m, &info));
    f->call.workspace = poisoned(NMM_U8, 1, (int64_t)info.workspace_bytes + 16).data;
    f->call.workspace_bytes = info.workspace_bytes;
    return plan;
}

static fixture *small(const char *scheme, nmm_dtype x_dtype) {
    return place(new_fixture(format_of(scheme, 24, 64), 3, x_dtype, NMM_F32));
}

static void *shifted(void *data, int bytes) { return (char *)data + bytes; }

TEST(bad_weights) {
    fixture *f = small("w4a16-g32", NMM_BF16);
    nmm_plan *plan = plan_for(f, 0);
    assert_call_refused(call.weight = NULL, "weight", "NULL");
    assert_call_refused(weight.data = NULL, "weight", "missing");
    assert_call_refused(weight.bytes--, "weight", "it needs");
    assert_call_refused(weight.data = shifted(weight.data, 8), "weight", "aligned to 16");
    assert_call_refused(weight.reserved[0] = 1, "weight", "reserved");
    nmm_plan_destroy(plan);
}

TEST(bad_inputs) {
    fixture *f = small("w4a16-g32", NMM_BF16);
    nmm_plan *plan = plan_for(f, 0);
    assert_call_refused(call.x.data = NULL, "x", "missing");
    assert_call_refused(call.x.cols = 63, "x", "[3, 63]; it must be [3, 64]");
    assert_call_refused(call.x.rows = -1, "x", "M is -1");
    assert_call_refused(call.x.dtype = NMM_I8, "x", "dtype is int8");
    assert_call_refused(call.x.dtype = (nmm_dtype)77, "x", "unknown dtype");
    assert_call_refused(call.x.row_stride = -64, "x", "not be negative");
    assert_call_refused(call.x.col_stride = INT64_MAX, "x", "2^48");
    assert_call_refused(call.x.data = shifted(call.x.data, 1), "x", "not aligned");
    assert_call_refused(call.x_scales = call.bias, "x_scales", "go with codes");
    assert_call_refused(call.bias.cols = 23, "bias", "it must be [1, 24]");
    assert_call_refused(call.bias.dtype = NMM_I32, "bias", "fp32, fp16 or bf16");
    assert_call_refused(call.row_scales = call.bias, "row_scales", "each group");
    assert_call_refused(call.reserved[COUNT_OF(call.reserved) - 1] = 1, "call", "reserved");
    nmm_plan_destroy(plan);
}

static void list(nmm_call *call, nmm_operand *one) {
    call->operands = one;
    call->operand_count = 1;
}

TEST(bad_lists) {
    fixture *f = small("w8a8", NMM_BF16);
    nmm_plan *plan = plan_for(f, 0);
    nmm_operand bias = {NMM_BIAS, f->call.bias}, scales = {NMM_ROW_SCALES, f->call.bias};
    nmm_operand unknown = {(nmm_role)1000, f->call.bias}, none = {.array = f->call.bias};
    assert_call_refused(call.operand_count = -1, "operand_count", "from 0");
    assert_call_refused(list(&call, NULL), "operands", "NULL");
    assert_call_refused(list(&call, &unknown), "operands[0]", "the role is 1000");
    assert_call_refused(list(&call, &none), "operands[0]", "the role is 0");
    assert_call_refused(list(&call, &bias), "bias", "given twice");
    scales.array.cols = 23;
    assert_call_refused(list(&call, &scales), "row_scales", "it must be [1, 24]");

    f->call.bias = (nmm_array){0};
    list(&f->call, &bias);
    assert_ok(nmm_plan_run(plan, &f->call));
    assert_right(f);
    nmm_plan_destroy(plan);
}

TEST(bad_codes) {
    fixture *f = small("w4a4", NMM_I4);
    nmm_plan *plan = plan_for(f, 0);
    assert_call_refused(call.x_scales.data = NULL, "x_scales", "missing");
    assert_call_refused(call.x_scales.rows = 2, "x_scales", "it must be [3, 1]");
    assert_call_refused(call.x.row_stride = 65, "x", "whole bytes");
    assert_call_refused(call.x.col_stride = 2, "x", "adjacent");
    assert_call_refused(call.x.dtype = NMM_E4M3, "x", "dtype is e4m3");
    nmm_plan_destroy(plan);
}

TEST(bad_outputs) {
    fixture *f = small("w8a8", NMM_F32);
    nmm_plan *plan = plan_for(f, 0);
    assert_call_refused(call.y.data = NULL, "y", "missing");
    assert_call_refused(call.y.rows = 2, "y", "it must be [3, 24]");
    assert_call_refused(call.y.dtype = NMM_I32, "y", "dtype is int32");
    assert_call_refused(call.y.col_stride = 2, "y", "adjacent");
    assert_call_refused(call.y.row_stride = 23, "y", "overlap");
    assert_call_refused(call.y.data = call.x.data, "y", "overlaps that of x");
    assert_call_refused(call.bias.data = call.y.data, "y", "overlaps that of bias");
    nmm_plan_destroy(plan);
}

TEST(bad_workspaces) {
    fixture *f = small("w8a8", NMM_F32);
    nmm_plan *plan = plan_for(f, 0);
    assert_call_refused(call.workspace_bytes = 1, "workspace", "it needs");
    assert_call_refused(call.workspace = shifted(call.workspace, 4), "workspace", "aligned to 16");
    assert_call_refused(call.workspace = call.y.data, "workspace", "overlaps");
    f->call.workspace_bytes--;
    assert_refused(nmm_plan_run(plan, &f->call), "workspace", "it needs");
    f->call.workspace = NULL;
    assert_refused(nmm_plan_run(plan, &f->call), "workspace", "missing");
    assert_untouched(f->call.y);
    nmm_plan_destroy(plan);
}

TEST(calls_that_are_not_the_plans) {
    fixture *f = small("w4a16-g32", NMM_BF16);
    nmm_plan *plan = plan_for(f, NMM_ALIGNED_X);
    nmm_call call = f->call;
    call.weight = &small("w4a16-g64", NMM_BF16)->weight;
    assert_refused(nmm_plan_run(plan, &call), "weight", "not the plan's");
    call = f->call;
    call.x.rows = call.y.rows = 2;
    assert_refused(nmm_plan_run(plan, &call), "x", "M from 3 to 3");
    call = f->call;
    call.x.row_stride = 63;
    assert_refused(nmm_plan_run(plan, &call), "x", "NMM_ALIGNED_X");
    assert_refused(nmm_plan_run(plan, NULL), "call", "NULL");
    assert_refused(nmm_plan_run(NULL, &call), "plan", "NULL");
    assert_refused(nmm_plan_describe(plan, 4, &(nmm_plan_info){0}), "m", "M from 3 to 3");
    assert_untouched(f->call.y);
    nmm_plan_destroy(plan);
}

TEST(bad_problems) {
    fixture *f = small("nf4", NMM_F16);
    nmm_context *device = under_test.device;
    nmm_problem wanted = problem_of(f);
    nmm_plan *plan = NULL;
    int64_t count;
    const nmm_plan_options unknown = {.config = "fastest"};
    assert_refused(nmm_plan_create(device, &wanted, &unknown, &plan), "config", "\"fastest\"");
    assert_refused(nmm_linear(device, &f->call, &unknown), "config", "\"fastest\"");
    assert_refused(nmm_linear(NULL, &f->call, NULL), "context", "NULL");
    assert_refused(nmm_linear_workspace(device, &f->call, NULL, NULL), "bytes", "NULL");
    assert_refused(nmm_plan_create(device, &wanted, &(nmm_plan_options){.flags = 1 << 30}, &plan),
                   "options", "flags 0x40000000");
    assert_refused(
        nmm_plan_create(device, &wanted, &(nmm_plan_options){.flags = NMM_RELU | NMM_SILU}, &plan),
        "options", "more than one activation");
    assert_refused(nmm_list_configs(device, &wanted, NULL, NULL, 1, &count), "names", "NULL");
    wanted.min_m = 4;
    assert_refused(nmm_plan_create(device, &wanted, NULL, &plan), "min_m", "to max_m");
    wanted.max_m = INT64_MAX;
    assert_refused(nmm_list_configs(device, &wanted, NULL, NULL, 0, &count), "max_m", "2^30");
    assert_null(plan);
    assert_untouched(f->call.y);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(bad_weights),    RUN(bad_inputs),
                                       RUN(bad_codes),      RUN(bad_outputs),
                                       RUN(bad_workspaces), RUN(calls_that_are_not_the_plans),
                                       RUN(bad_problems),   RUN(bad_lists)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
