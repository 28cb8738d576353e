/* Quantizing, packing, unpacking, dequantizing and joining, against the reference. */
#include <inttypes.h>

#include "format/format.h"
#include "support/watchdog.h"
#include "verify/tester.h"

typedef struct weight_test {
    test_fixture *fixture;
    generator random;
    ref_weight w;      /* the reference's quantization of `dense` */
    nmm_array dense;   /* on the host */
    nmm_array packed;  /* `w`, as the CPU packs it */
    nmm_weight placed; /* those bytes on the device */
    placement input_place, output_place;
} weight_test;

static nmm_array input(weight_test *t, const nmm_array *host) {
    return place_input(t->fixture, host, t->input_place);
}

static nmm_array output_like(weight_test *t, const nmm_array *host) {
    if (!host->data) return (nmm_array){0};
    return place_output(t->fixture, host->dtype, host->rows, host->cols, t->output_place);
}

static nmm_status expect_output(weight_test *t, const char *what, const nmm_array *placed,
                                const nmm_array *expected) {
    if (!expected->data) return NMM_OK;
    nmm_array got;
    TRY(read_operand(t->fixture, what, placed, &got));
    return expect_equal(what, &got, expected);
}

static nmm_array room_for_weight(weight_test *t) {
    return place_output(t->fixture, NMM_U8, 1, t->packed.cols, CONTIGUOUS);
}

static nmm_plain each_member(weight_test *t, const nmm_plain *host,
                             nmm_array (*place)(weight_test *, const nmm_array *)) {
    return (nmm_plain){.codes = place(t, &host->codes),
                       .scales = place(t, &host->scales),
                       .zeros = place(t, &host->zeros),
                       .table = place(t, &host->table),
                       .perm = place(t, &host->perm),
                       .x_scale = place(t, &host->x_scale),
                       .row_scales = place(t, &host->row_scales),
                       .smoothing = place(t, &host->smoothing),
                       .super_scales = place(t, &host->super_scales),
                       .byte_codes = host->byte_codes};
}

static nmm_status expect_unpacks_to(weight_test *t, const nmm_weight *weight,
                                    const nmm_plain *expected, const char *after) {
    nmm_plain got = each_member(t, expected, output_like);
    TRY(t->fixture->status);
    TRY(nmm_unpack(t->fixture->device, weight, &got, NULL));
    const struct {
        const char *name;
        const nmm_array *got, *expected;
    } members[] = {{"scales", &got.scales, &expected->scales},
                   {"zeros", &got.zeros, &expected->zeros},
                   {"codes", &got.codes, &expected->codes},
                   {"table", &got.table, &expected->table},
                   {"perm", &got.perm, &expected->perm},
                   {"x_scale", &got.x_scale, &expected->x_scale},
                   {"smoothing", &got.smoothing, &expected->smoothing},
                   {"super_scales", &got.super_scales, &expected->super_scales},
                   {"row_scales", &got.row_scales, &expected->row_scales}};
    for (int i = 0; i < COUNT_OF(members); i++) {
        char what[NMM_NAME_BYTES];
        snprintf(what, sizeof what, "after %s, %s", after, members[i].name);
        TRY(expect_output(t, what, members[i].got, members[i].expected));
    }
    return NMM_OK;
}

static nmm_status test_round_trip(weight_test *t, bool byte_codes) {
    nmm_plain host = callers_plain(&t->w);
    host.byte_codes = byte_codes;
    if (!byte_codes) host.codes = ref_bit_stream(&t->w);
    nmm_plain plain = each_member(t, &host, input);
    nmm_array packed = room_for_weight(t);
    nmm_weight weight = weight_at(&t->w.format, &packed);
    TRY(t->fixture->status);
    TRY(nmm_pack(t->fixture->device, &plain, &weight, NULL));
    TRY(expect_output(t, "after pack, bytes", &packed, &t->packed));
    return expect_unpacks_to(t, &weight, &host, byte_codes ? "unpack" : "unpack to a bit stream");
}

/* Quantizes on the device. `options` holds host arrays. */
static nmm_status quantize_placed(weight_test *t, nmm_quantize_options options, nmm_array *packed) {
    options.table = input(t, &options.table);
    options.perm = input(t, &options.perm);
    options.x_scale = input(t, &options.x_scale);
    options.smoothing = input(t, &options.smoothing);
    options.importance = input(t, &options.importance);
    nmm_array dense = input(t, &t->dense);
    *packed = room_for_weight(t);
    nmm_weight weight = weight_at(&t->w.format, packed);
    TRY(t->fixture->status);
    return nmm_quantize(t->fixture->device, &dense, &options, &weight, NULL);
}

static nmm_quantize_options host_options(const weight_test *t) {
    nmm_plain plain = callers_plain(&t->w);
    return (nmm_quantize_options){.table = plain.table,
                                  .perm = plain.perm,
                                  .x_scale = plain.x_scale,
                                  .smoothing = plain.smoothing};
}

static nmm_status test_quantize(weight_test *t) {
    nmm_array packed;
    TRY(quantize_placed(t, host_options(t), &packed));
    nmm_weight weight = weight_at(&t->w.format, &packed);
    nmm_plain expected = callers_plain(&t->w);
    TRY(expect_unpacks_to(t, &weight, &expected, "quantize"));
    return expect_output(t, "after quantize, bytes", &packed, &t->packed);
}

static double squared_error(const ref_weight *w, const nmm_array *dense,
                            const nmm_array *importance) {
    nmm_array restored = new_array(NMM_F32, dense->rows, dense->cols);
    ref_dequantize(w, &restored);
    double sum = 0;
    for (int64_t row = 0; row < dense->rows; row++) {
        for (int64_t col = 0; col < dense->cols; col++) {
            double error = get_element(&restored, row, col) - get_element(dense, row, col);
            sum += error * error * (importance->data ? get_element(importance, 0, col) : 1.0);
        }
    }
    return sum;
}

static nmm_status test_search(weight_test *t) {
    nmm_quantize_options options = host_options(t);
    options.search = 1;
    /* A rotation mixes the columns, so that their weighted error is no longer what is searched. */
    if (!t->w.format.hadamard && random_below(&t->random, 2)) {
        options.importance = new_array(NMM_F32, 1, t->dense.cols);
        for (int64_t col = 0; col < t->dense.cols; col++)
            set_element(&options.importance, 0, col, random_between(&t->random, 0, 8));
    }
    nmm_array packed, on_host = new_array(NMM_U8, 1, t->packed.cols);
    nmm_weight weight = weight_at(&t->w.format, &on_host);
    TRY(nmm_quantize(t->fixture->host, &t->dense, &options, &weight, NULL));
    TRY(quantize_placed(t, options, &packed));
    TRY(expect_output(t, "after a search, bytes", &packed, &on_host));

    ref_weight searched = ref_new_weight(&t->w.format);
    nmm_plain plain = callers_plain(&searched);
    TRY(nmm_unpack(t->fixture->host, &weight, &plain, NULL));
    searched.plain.table = t->w.plain.table;
    double with = squared_error(&searched, &t->dense, &options.importance);
    double without = squared_error(&t->w, &t->dense, &options.importance);
    /* The search compares sums that it forms in fp32. */
    if (with <= without * (1 + 1e-5)) return NMM_OK;
    return WRONG("the search raised the squared error from %.9g to %.9g", without, with);
}

static nmm_status test_dequantize(weight_test *t) {
    nmm_array expected = new_array(t->dense.dtype, t->dense.rows, t->dense.cols);
    ref_dequantize(&t->w, &expected);
    nmm_array dense = output_like(t, &expected);
    TRY(t->fixture->status);
    TRY(nmm_dequantize(t->fixture->device, &t->placed, &dense, NULL));
    return expect_output(t, "after dequantize, dense", &dense, &expected);
}

static nmm_status test_activations(weight_test *t, nmm_dtype code_dtype) {
    const int64_t m = 7, k = t->dense.cols;
    nmm_array x = random_floats(&t->random, t->dense.dtype, m, k, ANY_VALUES);
    memset(element_address(&x, 1, 0), 0, elements_bytes(x.dtype, k));
    set_element(&x, 2, k / 2, NAN);
    set_element(&x, 3, k - 1, -INFINITY);
    nmm_array codes = new_array(code_dtype, m, k);
    nmm_array scales = new_array(NMM_F32, m, ceil_div(k, t->w.x_scale_span));
    float *values = temporary((size_t)k, sizeof *values);
    for (int64_t row = 0; row < m; row++) {
        ref_change_basis(&t->w, ROW_OF_X, &x, row, values);
        ref_quantize_activations(&t->w, values, (float *)scales.data + row * scales.cols);
        for (int64_t col = 0; col < k; col++) set_element(&codes, row, col, values[col]);
    }
    nmm_array placed = input(t, &x);
    nmm_array got_codes = output_like(t, &codes), got_scales = output_like(t, &scales);
    TRY(t->fixture->status);
    TRY(nmm_quantize_activations(t->fixture->device, &t->placed, &placed, &got_codes, &got_scales,
                                 NULL));
    TRY(expect_output(t, "activation scales", &got_scales, &scales));
    return expect_output(t, "activation codes", &got_codes, &codes);
}

static void keep_rows(nmm_array *a, int64_t first, int64_t end) {
    if (!a->data) return;
    a->data = element_address(a, first, 0);
    a->rows = end - first;
}

/* Cuts the weight in three, inside a block where its scales allow, and joins it again. */
static nmm_status test_concat(weight_test *t) {
    int64_t n = t->w.format.n, band = t->w.scale_rows;
    const int64_t cuts[] = {0, smaller(round_up(64, band), n), smaller(round_up(101, band), n), n};
    nmm_weight parts[3];
    int count = 0;
    for (int i = 0; i < 3; i++) {
        if (cuts[i] == cuts[i + 1]) continue;
        ref_weight part = t->w;
        part.format.n = cuts[i + 1] - cuts[i];
        keep_rows(&part.plain.codes, cuts[i], cuts[i + 1]);
        keep_rows(&part.plain.row_scales, cuts[i], cuts[i + 1]);
        keep_rows(&part.plain.super_scales, cuts[i], cuts[i + 1]);
        keep_rows(&part.plain.zeros, cuts[i], cuts[i + 1]);
        keep_rows(&part.plain.scales, cuts[i] / band, ceil_div(cuts[i + 1], band));
        nmm_array packed;
        TRY(pack_on_host(t->fixture, &part, &packed));
        packed = place_input(t->fixture, &packed, CONTIGUOUS);
        parts[count++] = weight_at(&part.format, &packed);
    }
    nmm_array packed = room_for_weight(t);
    nmm_weight joined = weight_at(&t->w.format, &packed);
    TRY(t->fixture->status);
    TRY(nmm_concat(t->fixture->device, parts, count, &joined, NULL));
    return expect_output(t, "after concat, bytes", &packed, &t->packed);
}

/* With a row of zeros, one of a single sign, one whose ratios fall on ties, and a tiny one. */
static nmm_array awkward_dense(generator *g, nmm_dtype dtype, int64_t n, int64_t k) {
    nmm_array dense = random_floats(g, dtype, n, k, ANY_VALUES);
    for (int64_t col = 0; col < k && n > 4; col++) {
        set_element(&dense, 1, col, 0);
        set_element(&dense, 2, col, random_between(g, 1, 2));
        set_element(&dense, 3, col, (float)(col % 31) / 2 - 7.5F);
        set_element(&dense, 4, col, ldexpf(get_element(&dense, 4, col), -20));
    }
    return dense;
}

static nmm_status test_each(weight_test *t, bool search) {
    bool quantizes = !t->w.is_gguf;
    if (quantizes) ref_quantize(&t->w, &t->dense);
    TRY(pack_on_host(t->fixture, &t->w, &t->packed));
    nmm_array placed = place_input(t->fixture, &t->packed, CONTIGUOUS);
    t->placed = weight_at(&t->w.format, &placed);
    TRY(test_round_trip(t, true));
    TRY(test_round_trip(t, false));
    if (quantizes) TRY(test_quantize(t));
    TRY(test_dequantize(t));
    if (t->w.x_codes) TRY(test_activations(t, t->w.x_codes));
    if (t->w.x_codes == NMM_I4) TRY(test_activations(t, NMM_I8));
    TRY(test_concat(t));
    return search && quantizes ? test_search(t) : NMM_OK;
}

nmm_status test_weight_operations(test_fixture *f, const trial *t, int index,
                                  char label[LABEL_BYTES]) {
    static const shape sizes[WEIGHT_CASES] = {{0, 192, 384}, {0, 133, 299}, {0, 5, 1157}};
    weight_test test = {.fixture = f, .random = {t->seed + (uint64_t)index}};
    product_case c = draw_case(&test.random, t, sizes[index]);
    test.input_place = index ? c.x_place : CONTIGUOUS;
    test.output_place = index ? c.y_place : CONTIGUOUS;
    nmm_dtype dense_dtype = (nmm_dtype)(NMM_F32 + (t->seed + (uint64_t)index) % 3);
    c.perm = index == 1;
    c.smoothing = c.smoothing && !c.perm;
    snprintf(label, LABEL_BYTES,
             "%s weight %" PRId64 "x%" PRId64 ": dense %s, scales %s, inputs %s, outputs %s%s%s",
             t->scheme, c.shape.n, c.shape.k, dtype_name(dense_dtype), dtype_name(t->scale_dtype),
             placement_names[test.input_place], placement_names[test.output_place],
             c.perm        ? ", perm"
             : c.smoothing ? ", smoothing"
                           : "",
             c.stored_x_scale ? ", stored x_scale" : "");
    nmm_format format;
    /* A long rotation gets few rows. */
    int64_t n = c.shape.k > 2048 ? smaller(c.shape.n, 9) : c.shape.n;
    TRY(nmm_format_parse(t->scheme, n, c.shape.k, NMM_F32, &format));
    format.scale_dtype = t->scale_dtype;
    format.has_perm = c.perm;
    format.has_smoothing = c.smoothing;
    format.has_x_scale = c.stored_x_scale;
    test.w = random_weight(&test.random, &format, ANY_VALUES);
    test.dense = awkward_dense(&test.random, dense_dtype, format.n, format.k);
    watch_begin(label, 6);
    nmm_status status = test_each(&test, index > 0);
    watch_end();
    return status;
}
