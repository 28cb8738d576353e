#include "file/members.h"

#include <inttypes.h>
#include <string.h>

#include "base/arguments.h"
#include "base/text.h"

#define MEMBER(name) "." #name, offsetof(nmm_plain, name)
#define IF_PRESENT(flag) .flag_at = offsetof(nmm_format, flag)

const member members[] = {
    {MEMBER(codes), .is_matrix = true},
    {MEMBER(scales), .is_matrix = true},
    {MEMBER(zeros), .is_matrix = true},
    {MEMBER(table)},
    {MEMBER(perm), IF_PRESENT(has_perm)},
    {MEMBER(x_scale), IF_PRESENT(has_x_scale)},
    {MEMBER(row_scales)},
    {MEMBER(super_scales), .is_matrix = true},
    {MEMBER(smoothing), IF_PRESENT(has_smoothing)},
    {NULL},
};

const member *member_named(const char *name, size_t length) {
    EACH_MEMBER(m)
        if (strlen(m->suffix + 1) == length && !memcmp(m->suffix + 1, name, length)) return m;
    return NULL;
}

tensor *tensor_of(const nmm_file *file, const char *weight, const member *m) {
    const name_list *tensors = &file->container.tensors;
    size_t length = strlen(weight);
    /* In a state_dict, a layer's members lie beside its `weight`, and not below it. */
    if (file->has_labels && !strcmp(weight, "weight")) return find_named(tensors, m->suffix + 1);
    if (file->has_labels) (void)ends_in(weight, ".weight", &length);
    return find_joined(tensors, weight, length, m->suffix);
}

static void append_shape(text *t, const int64_t *shape, int axes) {
    append(t, "[");
    for (int i = 0; i < axes; i++) append(t, "%s%" PRId64, i ? ", " : "", shape[i]);
    append(t, "]");
}

static nmm_status check_tensor(const container *c, const tensor *t, const member *m,
                               const nmm_array *wanted, int experts) {
    if (!wanted->dtype) return REFUSE("the weight's scheme has no such member");
    if (t->type->dtype != wanted->dtype)
        return REFUSE("it is %s; it must be %s", t->type->tag, dtype_name((int)wanted->dtype));
    int64_t shape[3];
    int axes = 0;
    bool is_vector = !m->is_matrix && (wanted->rows == 1 || wanted->cols == 1);
    if (experts) shape[axes++] = experts;
    if (!is_vector) shape[axes++] = wanted->rows;
    shape[axes++] = is_vector ? wanted->rows * wanted->cols : wanted->cols;
    if (t->axes == axes && !memcmp(shape_of(c, t), shape, (size_t)axes * sizeof *shape))
        return NMM_OK;
    char shapes[256];
    text both = text_in(shapes, sizeof shapes);
    append_shape(&both, shape_of(c, t), t->axes);
    append(&both, "; it must be ");
    append_shape(&both, shape, axes);
    return REFUSE("its shape is %s", shapes);
}

/* Sets all that only the tensors tell. */
static nmm_status complete_format(const nmm_file *file, const char *weight, nmm_format *format) {
    const tensor *codes = tensor_of(file, weight, CODES), *scales = tensor_of(file, weight, SCALES);
    if (!codes || !scales) return member_is_missing(codes ? SCALES : CODES);
    if (!scales->type->dtype)
        return blame("tensor", scales->name,
                     REFUSE("it is %s, which no scales are", scales->type->tag));
    format->scale_dtype = scales->type->dtype;
    if (codes->axes == 3) {
        int64_t experts = shape_of(&file->container, codes)[0];
        if (experts < 1 || experts > INT32_MAX)
            return blame("tensor", codes->name,
                         REFUSE("no stack has %" PRId64 " experts", experts));
        format->experts = (int32_t)experts;
    }
    EACH_MEMBER(m)
        if (m->flag_at) *flag_in(format, m) = tensor_of(file, weight, m) != NULL;
    return NMM_OK;
}

nmm_status describe_weight(nmm_file *file, const char *scheme, int64_t n, int64_t k,
                           nmm_file_entry *e) {
    nmm_format_info info;
    TRY(nmm_format_parse(scheme, n, k, NMM_F32, &e->format));
    TRY(complete_format(file, e->name, &e->format));
    TRY(nmm_format_describe(&e->format, &info));
    e->bytes = info.packed_bytes;
    EACH_MEMBER(m) {
        tensor *t = tensor_of(file, e->name, m);
        const nmm_array *wanted = array_in(&info.plain, m);
        if (!t && wanted->dtype) return member_is_missing(m);
        if (!t) continue;
        TRY(blame("tensor", t->name,
                  check_tensor(&file->container, t, m, wanted, e->format.experts)));
        t->is_claimed = true;
    }
    return NMM_OK;
}
