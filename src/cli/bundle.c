/* A bundle is a cache folder, filled by making a program's calls on a context that only compiles.
 */
#include "cli/bundle.h"

#include <stdlib.h>

#include "base/store.h"
#include "cli/measure.h"
#include "cli/precompile.h"
#include "cli/report.h"
#include "format/format.h"
#include "plan/context.h"

#define ANY_SHAPES 4000 /* a sample that reaches every pick of a tree */

static nmm_status plan_once(nmm_context *device, const nmm_problem *p, const char *name,
                            uint32_t flags) {
    nmm_plan *plan;
    TRY(nmm_plan_create(device, p, &(nmm_plan_options){.config = name, .flags = flags}, &plan));
    nmm_plan_destroy(plan);
    return NMM_OK;
}

/* The kernels that make and read a weight, and that quantize activations on their own. */
static nmm_status use_weight(nmm_context *device, nmm_format format, nmm_dtype dtype) {
    format.n = 1;
    format.experts = 0;
    nmm_format_info info;
    TRY(nmm_format_describe(&format, &info));
    generator g = {0};
    ref_weight w = random_weight(&g, &format, ANY_VALUES);
    nmm_plain plain = callers_plain(&w);
    plain.byte_codes = 1;
    nmm_array dense = random_floats(&g, dtype, 1, format.k, ANY_VALUES);
    nmm_weight weight = {
        .format = format, .bytes = info.packed_bytes, .data = temporary(info.packed_bytes, 1)};
    TRY(nmm_pack(device, &plain, &weight, NULL));
    TRY(nmm_unpack(device, &weight, &plain, NULL));
    nmm_quantize_options options = {
        .table = plain.table, .perm = plain.perm, .smoothing = plain.smoothing};
    if (!w.is_gguf) TRY(nmm_quantize(device, &dense, &options, &weight, NULL));
    TRY(nmm_dequantize(device, &weight, &dense, NULL));
    if (!info.x_code_dtype) return NMM_OK;
    nmm_array codes =
        new_array(info.x_code_dtype == NMM_I4 ? NMM_I8 : info.x_code_dtype, 1, format.k);
    nmm_array scales = new_array(NMM_F32, 1, info.x_scale_cols);
    return nmm_quantize_activations(device, &weight, &dense, &codes, &scales, NULL);
}

/* X may also come as codes, and the weight with a permutation or smoothing. */
static nmm_status add_variants(const settings *s, nmm_context *device, const bench_item *item) {
    nmm_problem p = item->problem, alone = without_pass(&p, plan_flags(s));
    const char *name = item->configs.items[0].name;
    TRY(plan_once(device, &alone, name, plan_flags(s)));
    for (p.format.has_perm = 0; p.format.has_perm < 2; p.format.has_perm++) {
        TRY(plan_once(device, &p, name, plan_flags(s)));
        TRY(use_weight(device, p.format, s->dtype));
    }
    p.format.has_perm = 0;
    p.format.has_smoothing = 1;
    if (nmm_format_describe(&p.format, &(nmm_format_info){0}) == NMM_OK) {
        TRY(plan_once(device, &p, name, plan_flags(s)));
        TRY(use_weight(device, p.format, s->dtype));
    }
    /* A stack's pass finds each expert's stored scale. */
    p.format.has_smoothing = 0;
    p.format.has_x_scale = 1;
    if (p.format.experts && nmm_format_describe(&p.format, &(nmm_format_info){0}) == NMM_OK)
        TRY(plan_once(device, &p, name, plan_flags(s)));
    for (int dtype = NMM_F32; dtype <= NMM_BF16 && item->size.experts; dtype++) {
        moe_job no_rows = {.x.dtype = (int)s->dtype, .weights.dtype = dtype};
        TRY(device->backend->run_moe_step(device, &no_rows, MOE_GATHER, NULL));
    }
    return NMM_OK;
}

static nmm_status compile_all(settings *s, nmm_context *device) {
    bool any_shape = !s->shapes.count;
    if (any_shape) s->sample = ANY_SHAPES;
    fill_defaults(s, device);
    int count = s->scheme_count * s->shapes.count;
    bench_item *items = temporary((size_t)count, sizeof *items);
    for (int i = 0; i < count; i++) {
        bench_item *item = &items[i];
        *item = (bench_item){.scheme = s->schemes[i / s->shapes.count],
                             .size = s->shapes.items[i % s->shapes.count]};
        nmm_format rounded;
        TRY(parse_rounding_k(item->scheme, item->size.n, item->size.k, &rounded));
        if (any_shape) item->size.k = rounded.k;
        if (any_shape && operation_has(s->operation, NMM_GATED))
            item->size.n = round_up(item->size.n, i % 2 ? 2 : 2 * BLOCK_ROWS);
        TRY(problem_at(s, item->scheme, item->size, &item->problem));
        TRY(list_candidates(s, device, &item->problem, false, &item->configs));
    }
    TRY(precompile(s, device, items, count));
    for (const bench_item *item = items; item < items + count; item++)
        for (int i = 0; i < item->configs.count; i++)
            TRY(plan_once(device, &item->problem, item->configs.items[i].name, plan_flags(s)));
    for (int i = 0; i < count; i++) {
        bool is_new_kind =
            i % s->shapes.count == 0 || !items[i].size.experts != !items[i - 1].size.experts;
        if (is_new_kind) TRY(add_variants(s, device, &items[i]));
    }
    return NMM_OK;
}

/* The cache lets a write fail in silence. A context that may not compile shows whether one did. */
static nmm_status fill_bundle(settings *s, bool never_compile) {
    nmm_context_options options = {
        .arch = s->arch, .cache_dir = s->out, .trees = s->trees, .never_compile = never_compile};
    nmm_context *device;
    TRY(create_offline_context(&options, &device));
    settings own = *s;
    nmm_status status = compile_all(&own, device);
    nmm_context_destroy(device);
    return status;
}

nmm_status build_bundle(settings *s) {
    if (s->word_count > 1 || !s->arch || !s->out || !s->scheme_count || wants_best(s))
        return REFUSE(
            "usage: nibblemm cache build --arch NAME --scheme NAME --out FOLDER [options]");
    char nvrtc[512];
    TRY(cuda_backend.describe_compiler(nvrtc, sizeof nvrtc));
    if (!store_is_writable(s->out, KERNELS_SHELF))
        return FAIL(NMM_IO_FAILED, "cannot write to %s: %m", s->out);
    TRY(fill_bundle(s, false));
    printf("verifying\n");
    if (fill_bundle(s, true) != NMM_OK)
        return FAIL(NMM_IO_FAILED, "not every kernel could be written to %s; is the disk full?",
                    s->out);
    int kernels = 0;
    if (!store_seal(s->out, KERNELS_SHELF, &kernels))
        return FAIL(NMM_IO_FAILED, "cannot make %s read-only: %m", s->out);
    printf("%s holds %d kernels, from NVRTC %s\n", s->out, kernels, nvrtc);
    return NMM_OK;
}
