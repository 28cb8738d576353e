/* What the fuzzers share. Each defines fuzz(), which may use temporary memory. */
#ifndef NMM_TESTS_FUZZ_H
#define NMM_TESTS_FUZZ_H

#include <stdlib.h>

#include "verify/tester.h"

#define EXPECT(rule)                                                                               \
    do {                                                                                           \
        if (rule) break;                                                                           \
        fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", __FILE__, __LINE__, #rule,          \
                nmm_last_error());                                                                 \
        abort();                                                                                   \
    } while (0)

static void fuzz(const char *bytes, size_t count);

/* Whether the input was taken. A refusal must be one of an argument. */
static inline bool accepted(nmm_status status) {
    EXPECT(status == NMM_OK || (status == NMM_INVALID_ARGUMENT && *nmm_last_error()));
    return status == NMM_OK;
}

static inline char *terminated(const char *bytes, size_t count) {
    return memcpy(temporary(count + 1, 1), bytes, count);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    void *mark = temporary_mark();
    fuzz((const char *)bytes, count);
    temporary_release(mark);
    return 0;
}

#endif
