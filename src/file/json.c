#include "file/json.h"

#include <string.h>

#define DIGITS "0123456789"

static nmm_status expected(const json *j, const char *what) {
    return REFUSE("the header's JSON needs %s at its byte %td", what, j->at - j->start);
}

static void skip_space(json *j) {
    while (*j->at == ' ' || *j->at == '\t' || *j->at == '\n' || *j->at == '\r') j->at++;
}

/* Moves past one byte, if it is among `bytes`. */
static bool takes_one_of(json *j, const char *bytes) {
    bool found = *j->at && strchr(bytes, *j->at);
    j->at += found;
    return found;
}

bool json_takes(json *j, const char *token) {
    skip_space(j);
    size_t length = strlen(token);
    if (strncmp(j->at, token, length) != 0) return false;
    j->at += length;
    return true;
}

nmm_status json_finish(json *j) {
    skip_space(j);
    return j->at == j->end ? NMM_OK : expected(j, "to end");
}

static nmm_status read_items(json *j, bool has_keys, json_item item, void *argument) {
    const char *closer = has_keys ? "}" : "]";
    if (!json_takes(j, has_keys ? "{" : "[")) return expected(j, has_keys ? "'{'" : "'['");
    if (j->depth == MAX_JSON_DEPTH)
        return REFUSE("the header's JSON is nested over %d deep", MAX_JSON_DEPTH);
    if (json_takes(j, closer)) return NMM_OK;
    j->depth++;
    do {
        const char *key = NULL;
        if (has_keys) TRY(json_string(j, &key));
        if (has_keys && !json_takes(j, ":")) return expected(j, "':'");
        TRY(item(j, key, argument));
    } while (json_takes(j, ","));
    j->depth--;
    return json_takes(j, closer) ? NMM_OK : expected(j, has_keys ? "',' or '}'" : "',' or ']'");
}

nmm_status json_object(json *j, json_item item, void *argument) {
    return read_items(j, true, item, argument);
}

nmm_status json_array(json *j, json_item item, void *argument) {
    return read_items(j, false, item, argument);
}

static bool is_character(int32_t c) {
    return c >= 0 && c <= 0x10FFFF && (c < 0xD800 || c > 0xDFFF);
}

/* In UTF-8, with two bytes for U+0000. */
static int length_of(int32_t c) {
    return c >= 0x10000 ? 4 : c >= 0x800 ? 3 : c >= 0x80 || !c ? 2 : 1;
}

static char *put_character(char *to, int32_t c) {
    static const uint8_t marks[] = {0, 0, 0xC0, 0xE0, 0xF0};
    int length = length_of(c);
    for (int i = length - 1; i > 0; i--, c >>= 6) to[i] = (char)(0x80 | (c & 0x3F));
    to[0] = (char)(marks[length] | c);
    return to + length;
}

/* These three give -1 for a fault. */

static int32_t take_utf8(json *j) {
    uint8_t first = (uint8_t)*j->at++;
    if (first < 0x80) return first;
    if (first < 0xC2 || first > 0xF4) return -1;
    int length = first >= 0xF0 ? 4 : first >= 0xE0 ? 3 : 2;
    int32_t c = first & (0x7F >> length);
    for (int i = 1; i < length; i++) {
        if ((*j->at & 0xC0) != 0x80) return -1;
        c = c << 6 | (*j->at++ & 0x3F);
    }
    return length_of(c) == length ? c : -1;
}

static int32_t take_utf16_unit(json *j) {
    int32_t unit = 0;
    if (!takes_one_of(j, "u")) return -1;
    for (int i = 0; i < 4; i++) {
        char digit = *j->at;
        if (!takes_one_of(j, DIGITS "abcdefABCDEF")) return -1;
        unit = 16 * unit + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return unit;
}

static int32_t take_escape(json *j) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (takes_one_of(j, letters)) return (uint8_t)meanings[strchr(letters, j->at[-1]) - letters];
    int32_t high = take_utf16_unit(j);
    if (high < 0xD800 || high > 0xDBFF) return high;
    int32_t low = takes_one_of(j, "\\") ? take_utf16_unit(j) : -1;
    return low < 0xDC00 || low > 0xDFFF ? -1 : 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

nmm_status json_string(json *j, const char **string) {
    if (!json_takes(j, "\"")) return expected(j, "a string");
    char *to = j->at; /* no character grows, so it never passes `at` */
    *string = to;
    while (*j->at != '"') {
        if ((uint8_t)*j->at < ' ') return expected(j, "the end of a string");
        bool is_escape = *j->at == '\\';
        j->at += is_escape;
        int32_t c = is_escape ? take_escape(j) : take_utf8(j);
        if (!is_character(c)) return expected(j, is_escape ? "a valid escape" : "valid UTF-8");
        to = put_character(to, c);
    }
    j->at++;
    *to = '\0';
    return NMM_OK;
}

static bool takes_digits(json *j) {
    const char *first = j->at;
    while (*j->at >= '0' && *j->at <= '9') j->at++;
    return j->at > first;
}

static bool takes_integer(json *j) { return takes_one_of(j, "0") || takes_digits(j); }

nmm_status json_count(json *j, int64_t *count) {
    skip_space(j);
    char *first = j->at;
    bool fits = takes_integer(j);
    *count = 0;
    for (const char *digit = first; fits && digit < j->at; digit++)
        fits = !__builtin_mul_overflow(*count, 10, count) &&
               !__builtin_add_overflow(*count, *digit - '0', count);
    if (fits && !takes_one_of(j, ".eE")) return NMM_OK;
    j->at = first;
    return expected(j, "a whole number from 0 to 2^63 - 1");
}

static bool takes_number(json *j) {
    (void)takes_one_of(j, "-");
    if (!takes_integer(j) || (takes_one_of(j, ".") && !takes_digits(j))) return false;
    if (!takes_one_of(j, "eE")) return true;
    (void)takes_one_of(j, "+-");
    return takes_digits(j);
}

static nmm_status skip_item(json *j, const char *key, void *argument) {
    (void)key, (void)argument;
    return json_skip(j);
}

nmm_status json_skip(json *j) {
    const char *string;
    skip_space(j);
    if (*j->at == '{' || *j->at == '[') return read_items(j, *j->at == '{', skip_item, NULL);
    if (*j->at == '"') return json_string(j, &string);
    bool is_word = json_takes(j, "null") || json_takes(j, "true") || json_takes(j, "false");
    return is_word || takes_number(j) ? NMM_OK : expected(j, "a value");
}
