// A C++ program that multiplies through the installed library.
#include <nibblemm.h>

#include <vector>

static nmm_array row_of(std::vector<float> &values) {
    nmm_array array{};
    array.data = values.data();
    array.dtype = NMM_F32;
    array.rows = 1;
    array.cols = static_cast<int64_t>(values.size());
    return array;
}

int main() {
    nmm_context_options options{};
    options.device = "cpu";
    nmm_context *context;
    nmm_weight weight{};
    nmm_format_info info;
    if (nmm_context_create(&options, &context) ||
        nmm_format_parse("nf4", 1, 32, NMM_F32, &weight.format) ||
        nmm_format_describe(&weight.format, &info) ||
        nmm_allocate(context, weight.bytes = info.packed_bytes, &weight.data))
        return 1;
    std::vector<float> twos(32, 2), y(1);
    nmm_call call{};
    call.weight = &weight;
    call.x = row_of(twos);
    call.y = row_of(y);
    return nmm_quantize(context, &call.x, nullptr, &weight, nullptr) ||
           nmm_linear(context, &call, nullptr) || y[0] != 128;
}
