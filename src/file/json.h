/* A reader of JSON that builds no tree: the caller asks for each value as it comes. */
#ifndef NMM_FILE_JSON_H
#define NMM_FILE_JSON_H

#include <stdbool.h>

#include "base/error.h"

#define MAX_JSON_DEPTH 127

typedef struct json {
    char *start, *at, *end; /* `end` holds a zero byte */
    int depth;
} json;

/* Reads one value of an object or an array. In an array, `key` is NULL. */
typedef nmm_status (*json_item)(json *j, const char *key, void *argument);

nmm_status json_object(json *j, json_item item, void *argument);
nmm_status json_array(json *j, json_item item, void *argument);
/* Decodes it where it lies. U+0000 becomes the bytes C0 80, so that it ends no C string. */
nmm_status json_string(json *j, const char **string);
/* A whole number from 0 to INT64_MAX. */
nmm_status json_count(json *j, int64_t *count);
/* Moves past `token`, such as "null", if it comes next. */
bool json_takes(json *j, const char *token);
/* Checks a value of any kind, and drops it. */
nmm_status json_skip(json *j);
/* Refuses all but white space. */
nmm_status json_finish(json *j);

#endif
