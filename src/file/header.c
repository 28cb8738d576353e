/* The JSON at the start of a safetensors file. */
#include <string.h>

#include "file/container.h"
#include "file/json.h"

static const element_type types[] = {{"F32", 32, NMM_F32, "float32"},
                                     {"F16", 16, NMM_F16, "float16"},
                                     {"BF16", 16, NMM_BF16, "bfloat16"},
                                     {"U8", 8, NMM_U8, "uint8"},
                                     {"I8", 8, NMM_I8, "int8"},
                                     {"I32", 32, NMM_I32},
                                     {"F8_E4M3", 8, NMM_E4M3},
                                     {"BOOL", 8},
                                     {"F4", 4},
                                     {"F6_E2M3", 6},
                                     {"F6_E3M2", 6},
                                     {"F8_E5M2", 8},
                                     {"F8_E8M0", 8},
                                     {"F8_E4M3FNUZ", 8},
                                     {"F8_E5M2FNUZ", 8},
                                     {"I16", 16},
                                     {"U16", 16},
                                     {"U32", 32},
                                     {"C64", 64},
                                     {"F64", 64},
                                     {"I64", 64},
                                     {"U64", 64}};

typedef struct parser {
    container *container;
    bool has_metadata;
    /* Of the tensor that is being read. */
    tensor tensor;
    int offsets;
    unsigned seen; /* a bit for each of `fields` */
} parser;

static nmm_status read_dtype(json *j, parser *p) {
    const char *tag;
    TRY(json_string(j, &tag));
    for (p->tensor.type = types; p->tensor.type < types + COUNT_OF(types); p->tensor.type++)
        if (!strcmp(p->tensor.type->tag, tag)) return NMM_OK;
    return REFUSE("the dtype \"" NAME "\" is unknown", tag);
}

static nmm_status read_size(json *j, const char *key, void *argument) {
    (void)key;
    parser *p = argument;
    int64_t size;
    TRY(json_count(j, &size));
    if (++p->tensor.axes > MAX_AXES) return REFUSE("it has over %d axes", MAX_AXES);
    return add_item(&p->container->sizes, &size);
}

static nmm_status read_shape(json *j, parser *p) {
    p->tensor.shape_at = p->container->sizes.count;
    return json_array(j, read_size, p);
}

static nmm_status read_offset(json *j, const char *key, void *argument) {
    (void)key;
    parser *p = argument;
    return json_count(j, p->offsets++ ? &p->tensor.end : &p->tensor.begin);
}

static nmm_status read_offsets(json *j, parser *p) {
    p->offsets = 0;
    TRY(json_array(j, read_offset, p));
    return p->offsets == 2 ? NMM_OK : REFUSE("it has %d data_offsets; it must have 2", p->offsets);
}

static const struct {
    const char *key;
    nmm_status (*read)(json *j, parser *p);
} fields[] = {{"dtype", read_dtype}, {"shape", read_shape}, {"data_offsets", read_offsets}};

static nmm_status read_field(json *j, const char *key, void *argument) {
    parser *p = argument;
    for (int i = 0; i < COUNT_OF(fields); i++) {
        if (strcmp(fields[i].key, key) != 0) continue;
        if (p->seen & 1U << i) return REFUSE("it gives its %s twice", key);
        p->seen |= 1U << i;
        return fields[i].read(j, p);
    }
    return json_skip(j);
}

static nmm_status read_fields(json *j, parser *p) {
    p->seen = 0;
    TRY(json_object(j, read_field, p));
    for (int i = 0; i < COUNT_OF(fields); i++)
        if (!(p->seen & 1U << i)) return REFUSE("it has no %s", fields[i].key);
    return NMM_OK;
}

nmm_status add_within_limit(name_list *list, const void *item, const char *what) {
    if (list->count < MAX_HEADER_ITEMS) return add_item(list, item);
    return REFUSE("it has too many %s; the limit is %d", what, MAX_HEADER_ITEMS);
}

static nmm_status read_note(json *j, const char *key, void *notes) {
    note n = {key};
    TRY(blame("metadata", key, json_string(j, &n.value)));
    return add_within_limit(notes, &n, "keys in its metadata");
}

static nmm_status read_entry(json *j, const char *key, void *argument) {
    parser *p = argument;
    if (!strcmp(key, "__metadata__")) {
        if (p->has_metadata) return REFUSE("the header gives __metadata__ twice");
        p->has_metadata = true;
        return json_takes(j, "null") ? NMM_OK : json_object(j, read_note, &p->container->notes);
    }
    p->tensor = (tensor){key};
    TRY(blame("tensor", key, read_fields(j, p)));
    return add_within_limit(&p->container->tensors, &p->tensor, "tensors");
}

nmm_status parse_header(container *c, size_t bytes) {
    json j = {c->header, c->header, c->header + bytes};
    TRY(json_object(&j, read_entry, &(parser){c}));
    TRY(json_finish(&j));
    /* Where a key is repeated, the last one counts, as in the safetensors package. */
    sort_by_name(&c->tensors);
    sort_by_name(&c->notes);
    return NMM_OK;
}
