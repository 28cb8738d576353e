/* NMM_BATCH_INVARIANT: rows must keep their bits in another batch, place and config. */
#include "verify/tester.h"

static nmm_status expect_rows_alike(test_fixture *f, const trial *t, const product_case *c,
                                    const ref_product *whole, const nmm_array *y, int64_t first,
                                    const char *label) {
    ref_product p = product_from_row(whole, first);
    product_case moved = *c;
    moved.x_place = c->x_place < MISALIGNED ? MISALIGNED : PADDED_ROWS;
    nmm_weight weight;
    nmm_call call;
    TRY(place_product(f, &p, &moved, &weight, &call));

    /* Every config is compared with the first, and so with every other. */
    nmm_problem wanted = {weight.format, t->x_dtype, t->y_dtype, p.m, p.m, {0}};
    config_list *list = temporary(1, sizeof *list);
    TRY(list_every_config(f->device, &wanted, t->flags, list));
    nmm_plan_options options = {.config = list->items[0].name, .flags = t->flags};
    nmm_plan *plan;
    TRY(nmm_plan_create(f->device, &wanted, &options, &plan));
    nmm_array workspace, got, expected = *y;
    expected.data = element_address(y, first, 0);
    expected.rows = p.m;
    nmm_status status = give_workspace(f, plan, &call, &workspace);
    if (status == NMM_OK) status = run_watched(f, plan, &call, 1, label);
    nmm_plan_destroy(plan);
    TRY(status);
    TRY(read_operand(f, "y", &call.y, &got));
    char when[LABEL_BYTES];
    snprintf(when, sizeof when, "with the rows from %" PRId64 " on alone, in %s", first,
             options.config);
    return expect_same_bits(when, &got, &expected);
}

nmm_status expect_invariant(test_fixture *f, const trial *t, const product_case *c,
                            const ref_product *p, const nmm_array *y, const char *label) {
    if (p->m > 2) TRY(expect_rows_alike(f, t, c, p, y, 1, label));
    return expect_rows_alike(f, t, c, p, y, p->m - 1, label);
}

bool config_serves(nmm_context *device, const trial *t, shape size) {
    if (!(t->flags & (NMM_BATCH_INVARIANT | NMM_GATED))) return true;
    nmm_problem wanted = {.x_dtype = t->x_dtype, .y_dtype = t->y_dtype, .max_m = size.m};
    config_list list;
    /* A problem that is refused is the test's to report. */
    if (parse_rounding_k(t->scheme, size.n, size.k, &wanted.format) != NMM_OK) return true;
    wanted.format.scale_dtype = t->scale_dtype;
    wanted.format.experts = t->experts;
    if (list_every_config(device, &wanted, t->flags, &list) != NMM_OK) return true;
    for (int i = 0; i < list.count; i++)
        if (!strcmp(list.items[i].name, t->config.name)) return true;
    return false;
}
