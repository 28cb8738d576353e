/* From a weight's tensors to its packed bytes on a device, one expert at a time. */
#include "core/check.h"
#include "core/interrupt.h"
#include "core/memory.h"
#include "file/members.h"

#define STAGE_BYTES                                                                                \
    (1 << 20) /* small enough to stay in the cache between the read and the copy                   \
               */

typedef struct loader {
    scratch scratch;
    const nmm_file *file;
    const char *name;
    int experts;     /* 1 without a stack */
    nmm_weight one;  /* an expert, with no memory */
    nmm_plain plain; /* room for its members, on the device */
    void *stage;     /* on the host */
    size_t stage_bytes;
} loader;

static nmm_status prepare(loader *l) {
    nmm_format_info info;
    TRY(nmm_format_describe(&l->one.format, &info));
    l->one.bytes = info.packed_bytes;
    l->plain = info.plain;
    EACH_MEMBER(m) {
        nmm_array *a = array_in(&l->plain, m);
        view room = {0};
        if (a->dtype) TRY(scratch_view(&l->scratch, (int)a->dtype, a->rows, a->cols, &room));
        a->data = room.data;
    }
    l->stage_bytes = (size_t)smaller((int64_t)l->one.bytes, STAGE_BYTES);
    return scratch_host(&l->scratch, l->stage_bytes, &l->stage);
}

static nmm_status upload(const loader *l, const tensor *t, int expert, char *to) {
    size_t share = tensor_bytes(t) / (size_t)l->experts;
    for (size_t done = 0; done < share; done += l->stage_bytes) {
        size_t bytes = (size_t)smaller((int64_t)(share - done), (int64_t)l->stage_bytes);
        TRY(check_interrupt(l->scratch.context));
        TRY(read_tensor(&l->file->container, t, (size_t)expert * share + done, bytes, l->stage));
        TRY(nmm_copy(l->scratch.context, to + done, l->stage, bytes, l->scratch.stream));
    }
    return NMM_OK;
}

/* Expert e goes to `to + e * stride`. */
static nmm_status pack_experts(loader *l, void *to, size_t stride) {
    for (int e = 0; e < l->experts; e++) {
        EACH_MEMBER(m) {
            const tensor *t = tensor_of(l->file, l->name, m);
            if (t) TRY(upload(l, t, e, array_in(&l->plain, m)->data));
        }
        l->one.data = (char *)to + (size_t)e * stride;
        nmm_status status = nmm_pack(l->scratch.context, &l->plain, &l->one, l->scratch.stream);
        if (status != NMM_OK && l->experts > 1) set_error("expert %d: %s", e, nmm_last_error());
        TRY(status);
    }
    return NMM_OK;
}

static nmm_status load(loader *l, void *to, bool is_callers) {
    TRY(prepare(l));
    /* A bad value in a later expert must not leave the earlier ones written, so rehearse. */
    if (is_callers && l->experts > 1) {
        view spare;
        TRY(scratch_view(&l->scratch, NMM_U8, 1, (int64_t)l->one.bytes, &spare));
        TRY(pack_experts(l, spare.data, 0));
    }
    return pack_experts(l, to, l->one.bytes);
}

static nmm_status load_entry(nmm_context *context, const nmm_file *file, const nmm_file_entry *e,
                             nmm_weight *weight, void *stream) {
    nmm_weight loaded = {e->format, weight->data, weight->data ? weight->bytes : e->bytes};
    if (!loaded.data) TRY(nmm_allocate(context, loaded.bytes, &loaded.data));
    else TRY(check_bytes(context, "weight", loaded.data, loaded.bytes, e->bytes));
    loader l = {
        {context, stream}, file, stored_name(e), (int)larger(e->format.experts, 1), {e->format}};
    l.one.format.experts = 0;
    nmm_status status = scratch_finish(&l.scratch, load(&l, loaded.data, weight->data != NULL));
    if (status == NMM_OK) *weight = loaded;
    else if (!weight->data) (void)nmm_free(context, loaded.data);
    return status;
}

nmm_status nmm_file_load(nmm_context *context, const nmm_file *file, const char *name,
                         nmm_weight *weight, void *stream) {
    const nmm_file_entry *e;
    CHECK_GIVEN(context);
    CHECK_GIVEN(weight);
    CHECK_RESERVED("weight", weight);
    TRY(nmm_file_find(file, name, &e));
    if (!e->format.family)
        return blame_file(
            file->path,
            REFUSE("\"" NAME "\" is not quantized; nmm_file_read takes such tensors", name));
    return blame_file(file->path,
                      blame("weight", name, load_entry(context, file, e, weight, stream)));
}
