/* Reading and writing names such as "w4a16-g128-zp-h64". */
#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "base/text.h"
#include "format/format.h"

void format_name(const nmm_format *format, char name[NMM_NAME_BYTES]) {
    text t = text_in(name, NMM_NAME_BYTES);
    append(&t, "%s", family_of(format->family)->name);
    if (format->group) append(&t, "-g%d", format->group);
    if (format->has_zeros) append(&t, "-zp");
    if (format->hadamard) append(&t, "-h%d", format->hadamard);
    if (format->is_sparse) append(&t, "-s24");
}

static bool ends_word(char c) { return c == '\0' || c == '-'; }

/* The longest family name that the scheme starts with: "fp8-b128" before "fp8". */
static nmm_family take_family(const char **rest) {
    nmm_family found = NMM_FAMILY_NONE;
    size_t longest = 0;
    for (nmm_family id = NMM_W4A4; family_of(id); id++) {
        const char *name = family_of(id)->name;
        size_t length = strlen(name);
        if (length > longest && !strncasecmp(*rest, name, length) && ends_word((*rest)[length]))
            found = id, longest = length;
    }
    *rest += longest;
    return found;
}

/* The number in a suffix such as "-g128", or 0 if that does not come next. */
static int32_t take_number(const char **rest, const char *prefix) {
    if (strncasecmp(*rest, prefix, 2) != 0 || (*rest)[2] == '0') return 0;
    const char *next = *rest + 2;
    int32_t number = 0;
    for (; *next >= '0' && *next <= '9' && number < 100000000; next++)
        number = number * 10 + (*next - '0');
    if (!number || !ends_word(*next)) return 0;
    *rest = next;
    return number;
}

static bool take_word(const char **rest, const char *word) {
    size_t length = strlen(word);
    if (strncasecmp(*rest, word, length) != 0 || !ends_word((*rest)[length])) return false;
    *rest += length;
    return true;
}

static nmm_status refuse_family(const char *scheme) {
    char names[256];
    text t = text_in(names, sizeof names);
    for (nmm_family id = NMM_W4A4; family_of(id); id++) append(&t, " %s", family_of(id)->name);
    return REFUSE("scheme: \"%.64s\" is unknown; a scheme starts with one of%s", scheme, names);
}

nmm_status nmm_format_parse(const char *scheme, int64_t n, int64_t k, nmm_dtype dense_dtype,
                            nmm_format *format) {
    CHECK_GIVEN(scheme);
    CHECK_GIVEN(format);
    const char *rest = scheme;
    nmm_format parsed = {.n = n, .k = k, .family = take_family(&rest)};
    if (!parsed.family) return refuse_family(scheme);
    parsed.group = take_number(&rest, "-g");
    parsed.has_zeros = take_word(&rest, "-zp");
    parsed.hadamard = take_number(&rest, "-h");
    parsed.is_sparse = take_word(&rest, "-s24");
    if (*rest)
        return REFUSE(
            "scheme: \"%.64s\" ends in \"%.64s\"; the suffixes are -gN, -zp, -hN and -s24, in "
            "that order",
            scheme, rest);
    TRY(check_dtype("dense_dtype", dense_dtype, FLOAT_DTYPES));
    parsed.scale_dtype = parsed.group || family_of(parsed.family)->group ? dense_dtype : NMM_F32;
    if (family_of(parsed.family)->byte_scales) parsed.scale_dtype = NMM_U8;
    layout l;
    TRY(format_layout(&parsed, &l));
    *format = parsed;
    return NMM_OK;
}

nmm_status parse_scheme(const char *scheme, nmm_format *format) {
    return nmm_format_parse(scheme, 1, MAX_HADAMARD, NMM_BF16, format);
}
