/* A file of shapes. */
#include <sys/mman.h>
#include <unistd.h>

#include "cli/shapes.h"
#include "core/check.h"
#include "core/format.h"
#include "fuzz.h"

static nmm_status load_as_file(const char *bytes, size_t count, shape_list *list) {
    char path[32];
    int file = memfd_create("shapes", 0);
    EXPECT(write(file, bytes, count) == (ssize_t)count);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    nmm_status status = load_shapes(path, list);
    close(file);
    return status;
}

static void fuzz(const char *bytes, size_t count) {
    shape_list list = {0};
    if (!accepted(load_as_file(bytes, count, &list))) {
        EXPECT(list.count == 0);
        return;
    }
    EXPECT(list.count > 0);
    for (const shape *s = list.items; s < list.items + list.count; s++) {
        EXPECT(s->m >= 1 && s->m <= MAX_M && s->n >= 1 && s->n <= MAX_DIMENSION);
        EXPECT(s->k >= 1 && s->k <= MAX_DIMENSION);
    }
}
