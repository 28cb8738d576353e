#include "file/descriptions.h"

#include <stdlib.h>
#include <string.h>

#include "file/members.h"
#include "format/format.h"

#define SPACE " \t\n\v\f\r"
#define MAX_LABEL_BYTES 255

nmm_status check_version(const char *version) {
    if (version[0] >= '1' && version[0] <= '0' + LATEST_FILE_VERSION && !version[1]) return NMM_OK;
    return REFUSE("the format version is \"" NAME "\"; this release reads 1 to %d", version,
                  LATEST_FILE_VERSION);
}

/* One that is too large becomes INT64_MAX, which no format takes. */
static bool parse_size(const char *digits, int64_t *size) {
    *size = strtoll(digits, NULL, 10);
    return *digits && !digits[strspn(digits, "0123456789")];
}

static uint32_t bit_of(const member *m) { return 1U << (m - members); }

/* A bit for each member that `words` names. */
static nmm_status parse_members(const char *words, uint32_t *listed) {
    *listed = 0;
    for (size_t length; *(words += strspn(words, SPACE)); words += length) {
        length = strcspn(words, SPACE);
        const member *m = member_named(words, length);
        if (!m)
            return REFUSE("its member \"%.*s\" is unknown to this release",
                          (int)smaller((int64_t)length, 64), words);
        *listed |= bit_of(m);
    }
    return NMM_OK;
}

/* The scheme does not tell whether a weight has a perm or the like, so a list guards against its
 * loss. A label lists only those members. */
static nmm_status check_listed(const nmm_file *file, const char *weight, const char *words) {
    uint32_t listed;
    TRY(parse_members(words, &listed));
    EACH_MEMBER(m) {
        const tensor *t = tensor_of(file, weight, m);
        bool is_listed = listed & bit_of(m), belongs = m->flag_at || !file->has_labels;
        if (is_listed && !belongs) return REFUSE("a label does not list %s", m->suffix + 1);
        if (is_listed && !t) return member_is_missing(m);
        if (t && belongs && !is_listed)
            return blame("tensor", t->name, REFUSE("it is not among the weight's listed members"));
    }
    return NMM_OK;
}

static const char *note_on(const nmm_file *file, const char *weight, const char *suffix) {
    const note *n = find_joined(&file->container.notes, weight, strlen(weight), suffix);
    return n ? n->value : NULL;
}

static nmm_status size_in_notes(const nmm_file *file, const char *weight, const char *suffix,
                                int64_t *size) {
    const char *digits = note_on(file, weight, suffix);
    if (digits && parse_size(digits, size)) return NMM_OK;
    return REFUSE("the metadata gives %s as \"" NAME "\"; it must be a number", suffix + 1,
                  digits ? digits : "");
}

nmm_status describe_from_notes(nmm_file *file, const char *scheme, nmm_file_entry *e) {
    int64_t n, k;
    TRY(size_in_notes(file, e->name, ".n", &n));
    TRY(size_in_notes(file, e->name, ".k", &k));
    const char *listed = note_on(file, e->name, ".members"); /* older files have none */
    if (listed) TRY(check_listed(file, e->name, listed));
    return describe_weight(file, scheme, n, k, e);
}

bool is_label(const nmm_file *file, const tensor *t) {
    if (t->type->dtype != NMM_U8 || t->axes != 1) return false;
    EACH_MEMBER(m)
        if (tensor_of(file, t->name, m)) return true;
    return false;
}

/* "" once there are no more. */
static char *take_word(char **rest) {
    char *word = *rest + strspn(*rest, SPACE);
    *rest = word + strcspn(word, SPACE);
    if (**rest) *(*rest)++ = '\0';
    return word;
}

/* From "NxK" or "ExNxK". E is 0 without a stack. */
static bool parse_shape(char *shape, int64_t sizes[3]) {
    sizes[0] = 0;
    int first = strchr(shape, 'x') == strrchr(shape, 'x') ? 1 : 0;
    for (int i = first; i < 3; i++)
        if (!shape || !parse_size(strsep(&shape, "x"), &sizes[i])) return false;
    return !shape;
}

nmm_status describe_from_label(nmm_file *file, const tensor *label, nmm_file_entry *e) {
    char whole[MAX_LABEL_BYTES + 1] = "", words[sizeof whole], *rest = words;
    if (tensor_bytes(label) > MAX_LABEL_BYTES)
        return REFUSE("its label is too long; the limit is %d bytes", MAX_LABEL_BYTES);
    TRY(read_tensor(&file->container, label, 0, tensor_bytes(label), whole));
    memcpy(words, whole, sizeof whole);
    TRY(check_version(take_word(&rest)));
    const char *scheme = take_word(&rest);
    int64_t sizes[3];
    if (strlen(whole) != tensor_bytes(label) || !parse_shape(take_word(&rest), sizes))
        return REFUSE("its label is \"%s\", and not of the form \"1 w4a8 64x128 float32\"", whole);
    const char *scale_dtype = take_word(&rest);
    TRY(check_listed(file, e->name, rest));
    TRY(describe_weight(file, scheme, sizes[1], sizes[2], e));
    const element_type *stored = tensor_of(file, e->name, SCALES)->type;
    if (!stored->word || strcmp(stored->word, scale_dtype) != 0)
        return REFUSE("its scales are %s, but its label is \"%s\"", stored->tag, whole);
    if (sizes[0] == e->format.experts) return NMM_OK;
    return REFUSE("its codes hold %d experts, but its label is \"%s\"", e->format.experts, whole);
}
