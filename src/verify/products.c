/* One product against the reference. */
#include "core/check.h"
#include "format/format.h"
#include "verify/tester.h"

static void describe(const trial *t, const product_case *c, const problem *p,
                     char label[LABEL_BYTES]) {
    static const char *const styles[] = {"", ", small integers", ", identity x", ", far ranges",
                                         ", uneven scales"};
    text words = text_in(label, LABEL_BYTES);
    append(&words, "%s %s " SHAPE_FORMAT ": x %s %s, y %s %s, scales %s, others %s", t->scheme,
           t->config.name, SHAPE_PARTS(c->shape), dtype_name(t->x_dtype),
           placement_names[c->x_place], dtype_name(t->y_dtype), placement_names[c->y_place],
           dtype_name(t->scale_dtype), placement_names[c->others_place]);
    EACH_ROLE(role) {
        if (!c->dtypes[role] || !takes_operand(p, role) || operand_rules[role].dtype) continue;
        append(&words, ", %s", operand_rules[role].name);
        if (operand_rules[role].occasion != IF_SCALED_BY_ROWS)
            append(&words, " %s", dtype_name(c->dtypes[role]));
    }
    append(&words, "%s%s%s%s", styles[c->style],
           c->perm        ? ", perm"
           : c->smoothing ? ", smoothing"
                          : "",
           c->stored_x_scale ? ", stored x_scale" : "", c->odd_rows ? ", zero and NaN rows" : "");
    if (p->format.experts) append(&words, ", %d experts", p->format.experts);
    append_operation(&words, p->operation);
}

static void make_rows_odd(generator *g, const ref_product *p) {
    for (int64_t col = 0; col < p->x.cols && p->m > 1; col++) set_element(&p->x, 1, col, 0);
    const nmm_array *spoiled = is_floating(p->x.dtype) ? &p->x : &p->by_role[NMM_X_SCALES];
    /* Only a quantizer must turn an infinity into NaN. */
    bool quantized = p->weight->x_codes && is_floating(p->x.dtype);
    /* A sparse MMA skips the columns that a row of W does not keep. */
    bool everywhere = p->weight->format.is_sparse && !p->weight->x_codes;
    for (int64_t row = 2; row < p->m; row += 3) {
        int64_t one = random_below(g, spoiled->cols);
        for (int64_t col = 0; col < spoiled->cols; col++)
            if (everywhere || col == one)
                set_element(spoiled, row, col, quantized && row % 2 ? INFINITY : NAN);
    }
}

static bool nothing_rounds(const ref_product *p, value_style style) {
    const nmm_format *format = &p->weight->format;
    if (p->weight->by_quantize_x) return false;
    if (style != SMALL_INTEGERS) return style == IDENTITY_X && !p->weight->is_gguf;
    if (has_fixed_table(format) && p->weight->kind != CODES_E2M1) return false;
    if (!is_floating(p->x.dtype)) return true;
    return !format->hadamard && !format->has_smoothing &&
           (!p->weight->x_codes || format->has_x_scale);
}

static ref_product make_product(const problem *checked, const product_case *c, const ref_weight *w,
                                bool on_gpu, generator *g) {
    ref_product p = new_product(w, checked, on_gpu);
    random_operands(g, &p, checked, p.m, c->dtypes, c->style);
    p.experts = checked->format.experts;
    if (p.experts) p.by_role[NMM_ENDS] = random_ends(g, p.experts, p.m);
    if (c->odd_rows) make_rows_odd(g, &p);
    p.exact = nothing_rounds(&p, c->style);
    return p;
}

nmm_status place_product(test_fixture *f, const ref_product *p, const product_case *c,
                         nmm_weight *weight, nmm_call *call) {
    nmm_array packed;
    TRY(pack_weights(f, p, &packed));
    packed = place_input(f, &packed, CONTIGUOUS);
    *weight = weight_at(&p->weight->format, &packed);
    weight->format.experts = p->experts;
    *call = (nmm_call){.weight = weight};
    call->x = place_input(f, &p->x, c->x_place);
    nmm_operand *listed = temporary(ROLES, sizeof *listed);
    call->operands = listed;
    EACH_ROLE(role) {
        const operand_rule *rule = &operand_rules[role];
        bool adjacent =
            (rule->occasion == IF_SCALED_BY_ROWS || rule->dtype) && c->others_place >= STRIDED;
        nmm_array placed =
            place_input(f, &p->by_role[role], adjacent ? MISALIGNED : c->others_place);
        if (rule->member) memcpy((char *)call + rule->member, &placed, sizeof placed);
        else if (placed.data) listed[call->operand_count++] = (nmm_operand){(nmm_role)role, placed};
    }
    call->y = place_output(f, p->y_dtype, p->m, p->n, c->y_place);
    return f->status;
}

static bool rows_are_aligned(const nmm_array *x) {
    return x->col_stride == 1 && (uintptr_t)x->data % NMM_ALIGNMENT == 0 &&
           elements_bytes(x->dtype, x->row_stride) % NMM_ALIGNMENT == 0;
}

nmm_status test_product(test_fixture *f, const trial *t, const product_case *c,
                        char label[LABEL_BYTES]) {
    snprintf(label, LABEL_BYTES, "%s " SHAPE_FORMAT, t->scheme, SHAPE_PARTS(c->shape));
    nmm_problem wanted = {
        .x_dtype = t->x_dtype, .y_dtype = t->y_dtype, .min_m = c->shape.m, .max_m = c->shape.m};
    TRY(nmm_format_parse(t->scheme, c->shape.n, c->shape.k, NMM_F32, &wanted.format));
    wanted.format.scale_dtype = t->scale_dtype;
    wanted.format.experts = c->shape.experts ? (int32_t)c->shape.experts : t->experts;
    wanted.format.has_perm = c->perm;
    wanted.format.has_smoothing = c->smoothing;
    wanted.format.has_x_scale = c->stored_x_scale;
    nmm_plan_options options = {.config = t->config.name, .flags = t->flags};
    problem checked;
    TRY(check_problem(&wanted, &options, &checked));
    describe(t, c, &checked, label);

    generator g = {t->seed ^ hash_text(label)};
    const ref_weight *w = random_weights(&g, &checked, c->style);
    ref_product p = make_product(&checked, c, w, is_gpu(f->device), &g);
    nmm_weight weight;
    nmm_call call;
    TRY(place_product(f, &p, c, &weight, &call));

    if (rows_are_aligned(&call.x) && random_below(&g, 2)) options.flags |= NMM_ALIGNED_X;
    nmm_plan *plan;
    TRY(nmm_plan_create(f->device, &wanted, &options, &plan));
    nmm_array y;
    nmm_status status = run_and_compare(f, plan, &call, &p, label, &y);
    nmm_plan_destroy(plan);
    if (status != NMM_OK || !(t->flags & NMM_BATCH_INVARIANT)) return status;
    return expect_invariant(f, t, c, &p, &y, label);
}
