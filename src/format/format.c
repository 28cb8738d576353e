#include "format/format.h"

#include <inttypes.h>

#include "portable/activations.h"

_Static_assert(DTYPE_F32 == NMM_F32 && DTYPE_F16 == NMM_F16 && DTYPE_BF16 == NMM_BF16 &&
                   DTYPE_E4M3 == NMM_E4M3 && DTYPE_I8 == NMM_I8 && DTYPE_I4 == NMM_I4 &&
                   DTYPE_U8 == NMM_U8 && DTYPE_I32 == NMM_I32,
               "portable code numbers the dtypes as the header does");

/* NormalFloat: quantiles of the normal distribution, with an exact zero. */
static const float nf2[] = {-1, 0, 0.33791524171829224F, 1};
static const float nf3[] = {-1,
                            -0.4786291F,
                            -0.2171418F,
                            0,
                            0.16093020141124725F,
                            0.33791524171829224F,
                            0.5626170039176941F,
                            1};
static const float nf4[] = {-1,
                            -0.6961928009986877F,
                            -0.5250730514526367F,
                            -0.39491748809814453F,
                            -0.28444138169288635F,
                            -0.18477343022823334F,
                            -0.09105003625154495F,
                            0,
                            0.07958029955625534F,
                            0.16093020141124725F,
                            0.24611230194568634F,
                            0.33791524171829224F,
                            0.44070982933044434F,
                            0.5626170039176941F,
                            0.7229568362236023F,
                            1};

static const float e2m1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

static const family families[] = {
    [NMM_W4A4] = {"w4a4", 4, VALUES_UNIFORM, .x_codes = NMM_I4},
    [NMM_W4A8] = {"w4a8", 4, VALUES_UNIFORM, .x_codes = NMM_I8, .takes_groups = true,
                  .takes_sparsity = true},
    [NMM_W8A8] = {"w8a8", 8, VALUES_UNIFORM, .x_codes = NMM_I8, .takes_sparsity = true},
    [NMM_FP8] = {"fp8", 8, VALUES_E4M3, .x_codes = NMM_E4M3, .takes_sparsity = true},
    [NMM_FP8_B128] = {"fp8-b128", 8, VALUES_E4M3, .x_codes = NMM_E4M3, .w_block = SCALE_BLOCK,
                      .x_group = X_SCALE_COLS},
    [NMM_FP8A16] = {"fp8a16", 8, VALUES_E4M3, .takes_groups = true},
    [NMM_W2A16] = {"w2a16", 2, VALUES_UNIFORM, .takes_groups = true, .takes_zeros = true},
    [NMM_W3A16] = {"w3a16", 3, VALUES_UNIFORM, .takes_groups = true, .takes_zeros = true},
    [NMM_W4A16] = {"w4a16", 4, VALUES_UNIFORM, .takes_groups = true, .takes_zeros = true,
                   .takes_sparsity = true},
    [NMM_W8A16] = {"w8a16", 8, VALUES_UNIFORM, .takes_groups = true, .takes_zeros = true},
    [NMM_NF2] = {"nf2", 2, VALUES_TABLE, .takes_groups = true, .table = nf2},
    [NMM_NF3] = {"nf3", 3, VALUES_TABLE, .takes_groups = true, .table = nf3},
    [NMM_NF4] = {"nf4", 4, VALUES_TABLE, .takes_groups = true, .table = nf4},
    [NMM_LUT2] = {"lut2", 2, VALUES_TABLE, .takes_groups = true},
    [NMM_LUT3] = {"lut3", 3, VALUES_TABLE, .takes_groups = true},
    [NMM_LUT4] = {"lut4", 4, VALUES_TABLE, .takes_groups = true},
    [NMM_LUT2X2] = {"lut2x2", 2, VALUES_PAIRS, .takes_groups = true},
    [NMM_LUT3X2] = {"lut3x2", 3, VALUES_PAIRS, .takes_groups = true},
    [NMM_LUT4X2] = {"lut4x2", 4, VALUES_PAIRS, .takes_groups = true},
    [NMM_MXFP4] = {"mxfp4", 4, VALUES_TABLE, .table = e2m1, .group = 32, .byte_scales = DTYPE_E8M0},
    [NMM_NVFP4] = {"nvfp4", 4, VALUES_TABLE, .table = e2m1, .group = 16, .byte_scales = DTYPE_E4M3,
                   .also_scales_rows = true},
    [NMM_Q4_1] = {"q4_1", 4, VALUES_UNIFORM, .group = 32, .has_offsets = true},
    [NMM_Q5_1] = {"q5_1", 5, VALUES_UNIFORM, .group = 32, .has_offsets = true},
    [NMM_Q4_K] = {"q4_k", 4, VALUES_UNIFORM, .group = 32, .byte_scales = DTYPE_I8,
                  .has_offsets = true},
    [NMM_Q5_K] = {"q5_k", 5, VALUES_UNIFORM, .group = 32, .byte_scales = DTYPE_I8,
                  .has_offsets = true},
    [NMM_Q6_K] = {"q6_k", 6, VALUES_UNIFORM, .group = 16, .byte_scales = DTYPE_I8},
};

const family *family_of(nmm_family id) {
    return id > NMM_FAMILY_NONE && (unsigned)id < COUNT_OF(families) ? &families[id] : NULL;
}

static bool is_power_of_two_in(int value, int low, int high) {
    return value >= low && value <= high && (value & (value - 1)) == 0;
}

static nmm_status check_suffixes(const nmm_format *f, const family *kind) {
    if (f->group && !kind->takes_groups)
        return REFUSE("scheme: %s takes no -g%d", kind->name, f->group);
    if (f->group && !is_power_of_two_in(f->group, 32, 256))
        return REFUSE("scheme: the group is %d; it must be 32, 64, 128 or 256", f->group);
    if (f->has_zeros && !kind->takes_zeros)
        return REFUSE("scheme: %s takes no -zp; w2a16, w3a16, w4a16 and w8a16 do", kind->name);
    if (f->is_sparse && !kind->takes_sparsity)
        return REFUSE("scheme: %s takes no -s24; w4a8, w8a8, fp8 and w4a16 do", kind->name);
    if (f->hadamard && !is_power_of_two_in(f->hadamard, 2, MAX_HADAMARD))
        return REFUSE("scheme: the Hadamard block is %d; it must be a power of two from 2 to %d",
                      f->hadamard, MAX_HADAMARD);
    if (f->hadamard && f->k % f->hadamard)
        return REFUSE("scheme: the Hadamard block %d must divide K, which is %" PRId64, f->hadamard,
                      f->k);
    if (f->has_x_scale && (!kind->x_codes || kind->x_group))
        return REFUSE("x_scale: %s does not quantize activations by rows, so it takes none",
                      kind->name);
    if (f->has_smoothing && !kind->x_codes)
        return REFUSE("smoothing: %s does not quantize activations, so it takes none", kind->name);
    if (f->has_smoothing && f->has_perm)
        return REFUSE("smoothing: a weight takes that or a permutation, not both");
    return NMM_OK;
}

static nmm_status check_format(const nmm_format *f) {
    CHECK_RESERVED("format", f);
    const family *kind = family_of(f->family);
    if (!kind) return REFUSE("format: family %d is not one of nmm_family", (int)f->family);
    if (f->n < 1 || f->k < 1 || f->n > MAX_DIMENSION || f->k > MAX_DIMENSION)
        return REFUSE("format: the weight is [%" PRId64 ", %" PRId64
                      "]; N and K must be from 1 to %" PRId64,
                      f->n, f->k, MAX_DIMENSION);
    if (f->experts < 0 || f->experts > MAX_EXPERTS)
        return REFUSE("format: it has %d experts; the most is %d", f->experts, MAX_EXPERTS);
    TRY(check_dtype("scale_dtype", f->scale_dtype,
                    kind->byte_scales ? DTYPE_SET(NMM_U8) : FLOAT_DTYPES));
    TRY(check_suffixes(f, kind));
    if (kind->x_codes && kind->values == VALUES_UNIFORM && !f->group && f->k > MAX_INTEGER_SUM_K)
        return REFUSE("format: K is %" PRId64 "; %s needs it under %d, or its int32 sum could wrap",
                      f->k, kind->name, MAX_INTEGER_SUM_K + 1);
    return NMM_OK;
}

static void place_sections(const nmm_format *f, layout *l) {
    int scale_bytes = dtype_bits(l->scale_dtype) / 8, slots = l->block_groups * BLOCK_ROWS;
    l->scales_in_block = (code_cells(l) + l->is_sparse) * CELL_STRIDE;
    /* A lone scale takes a whole 32-byte sector, to keep the next block aligned. */
    l->zeros_in_block = l->scales_in_block + (l->scale_rows > 1 ? 32 : slots * scale_bytes);
    int zero_bytes = l->has_offsets ? scale_bytes : l->has_zeros;
    l->super_scales_in_block = l->zeros_in_block + (int)larger(slots, BLOCK_ROWS) * zero_bytes;
    l->block_bytes = l->super_scales_in_block + l->super_scales * BLOCK_ROWS * 2;
    l->row_scales_at = l->row_blocks * l->col_blocks * l->block_bytes;
    int64_t rows = l->row_blocks * BLOCK_ROWS;
    l->max_scales_at =
        l->row_scales_at + (l->has_row_scales ? rows * dtype_bits(l->row_scale_dtype) / 8 : 0);
    l->table_at = l->max_scales_at + (has_max_scales(l) ? 2 * rows : 0);
    l->x_scale_at = l->table_at + 4 * (int64_t)l->table_floats;
    l->by_column_at = l->x_scale_at + (f->has_x_scale ? NMM_ALIGNMENT : 0);
    int64_t words = f->has_perm ? f->k : f->has_smoothing ? round_up(f->k, 8) : 0; /* as read */
    l->bytes = l->by_column_at + round_up(4 * words, NMM_ALIGNMENT);
}

nmm_status format_layout(const nmm_format *format, layout *l) {
    TRY(check_format(format));
    const family *kind = family_of(format->family);
    int group = kind->w_block ? kind->w_block : kind->group ? kind->group : format->group;
    int table_floats = kind->values == VALUES_TABLE   ? 1 << kind->bits
                       : kind->values == VALUES_PAIRS ? 2 << 2 * kind->bits
                                                      : 0;
    *l = (layout){
        .n = format->n,
        .k = format->k,
        .row_blocks = ceil_div(format->n, BLOCK_ROWS),
        .col_blocks = ceil_div(format->k, BLOCK_COLS),
        .groups = group ? ceil_div(format->k, group) : 1,
        .bits = kind->bits,
        .values = kind->values,
        .order = kind->x_codes  ? ORDER_BYTES
                 : table_floats ? ORDER_PAIRS
                                : ORDER_HALVES,
        .x_codes = (int)kind->x_codes,
        .x_group = kind->x_group,
        .scale_dtype = kind->byte_scales ? kind->byte_scales : (int)format->scale_dtype,
        .has_row_scales = !group || kind->also_scales_rows,
        .row_scale_dtype = group ? DTYPE_F32 : (int)format->scale_dtype,
        .is_e2m1 = kind->table == e2m1,
        .group = group,
        .scale_rows = kind->w_block ? kind->w_block : 1,
        .block_groups = group ? (int)ceil_div(BLOCK_COLS, group) : 0,
        .has_zeros = format->has_zeros != 0,
        .is_sparse = format->is_sparse != 0,
        .has_offsets = kind->has_offsets,
        .super_scales = kind->byte_scales == DTYPE_I8 ? 1 + kind->has_offsets : 0,
        .table_floats = table_floats,
        .experts = format->experts,
    };
    place_sections(format, l);
    return NMM_OK;
}

nmm_status lone_layout(const char *name, const nmm_format *format, layout *l) {
    TRY(format_layout(format, l));
    return l->experts ? REFUSE("%s: it is a stack; give one expert at a time", name) : NMM_OK;
}

bool formats_equal(const nmm_format *a, const nmm_format *b) {
    return a->n == b->n && a->k == b->k && a->family == b->family && a->experts == b->experts &&
           a->scale_dtype == b->scale_dtype && a->group == b->group &&
           !a->has_zeros == !b->has_zeros && a->hadamard == b->hadamard &&
           !a->has_perm == !b->has_perm && !a->has_x_scale == !b->has_x_scale &&
           !a->has_smoothing == !b->has_smoothing && !a->is_sparse == !b->is_sparse;
}

static nmm_array shape_if(bool used, nmm_dtype dtype, int64_t rows, int64_t cols) {
    return used ? (nmm_array){.dtype = dtype, .rows = rows, .cols = cols} : (nmm_array){0};
}

nmm_plain plain_shapes(const nmm_format *format, const layout *l) {
    bool callers_table = l->table_floats && !family_of(format->family)->table;
    bool pairs = l->values == VALUES_PAIRS;
    return (nmm_plain){
        .codes = shape_if(true, NMM_U8, l->n, ceil_div(l->k * l->bits, 8)),
        .scales = shape_if(true, format->scale_dtype, ceil_div(l->n, l->scale_rows), l->groups),
        .zeros = l->has_offsets ? shape_if(true, format->scale_dtype, l->n, l->groups)
                                : shape_if(l->has_zeros, NMM_U8, l->n, l->groups),
        .table = shape_if(callers_table, NMM_F32, pairs ? l->table_floats / 2 : 1,
                          pairs ? 2 : l->table_floats),
        .perm = shape_if(format->has_perm, NMM_I32, 1, l->k),
        .x_scale = shape_if(format->has_x_scale, NMM_F32, 1, 1),
        .row_scales = shape_if(has_two_scales(l), NMM_F32, l->n, 1),
        .smoothing = shape_if(format->has_smoothing, NMM_F32, 1, l->k),
        .super_scales = shape_if(l->super_scales, NMM_F16, l->n, l->col_blocks * l->super_scales),
    };
}

int64_t x_scale_cols(const layout *l) {
    if (!l->x_codes) return 0;
    return l->x_group ? ceil_div(l->k, l->x_group) : 1;
}

const char *against_quantize_x(const nmm_format *format, const layout *l, uint32_t flag) {
    if (l->x_codes && (!l->group || l->x_group)) return "it quantizes X by a rule of its own";
    if (l->is_sparse) return "it is sparse";
    if (l->bits == 8) return "its codes have 8 bits already";
    if (l->values == VALUES_PAIRS) return "its table holds pairs";
    if (flag == NMM_QUANTIZE_X_FP8) return format->has_x_scale ? "its x_scale is for int8" : NULL;
    return l->k > MAX_INTEGER_SUM_K ? "K is 131072 or more, so an int32 sum could wrap" : NULL;
}

nmm_status nmm_format_describe(const nmm_format *format, nmm_format_info *info) {
    CHECK_GIVEN(format);
    CHECK_GIVEN(info);
    layout l;
    TRY(format_layout(format, &l));
    *info = (nmm_format_info){.bits = l.bits,
                              .x_code_dtype = (nmm_dtype)l.x_codes,
                              .x_scale_cols = x_scale_cols(&l),
                              .packed_bytes = (size_t)stack_bytes(&l),
                              .plain = plain_shapes(format, &l),
                              .scale_cols = l.group};
    const uint32_t flags[] = {NMM_QUANTIZE_X_INT8, NMM_QUANTIZE_X_FP8};
    for (int i = 0; i < COUNT_OF(flags); i++)
        if (!against_quantize_x(format, &l, flags[i])) info->quantize_x_flags |= flags[i];
    format_name(format, info->scheme);
    return NMM_OK;
}
