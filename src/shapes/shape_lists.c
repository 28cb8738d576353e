/* The built-in lists of shapes, and reading a list's file. */
#include <errno.h>

#include "shapes/shapes.h"

#define MAX_FILE_BYTES ((size_t)16 << 20)

static const int64_t llm_batches[] = {1, 16, 64, 256, 1024, 4096};
static const shape llm_layers[] = {{0, 4096, 4096},  {0, 6144, 4096}, {0, 28672, 4096},
                                   {0, 4096, 14336}, {0, 8192, 8192}, {0, 57344, 8192}};

static const int64_t moe_batches[] = {1, 16, 256, 4096};
static const struct {
    int64_t experts, picks, hidden, width;
} moe_models[] = {
    {128, 8, 2048, 768},  /* Qwen3-30B-A3B */
    {8, 2, 4096, 14336},  /* Mixtral-8x7B */
    {256, 8, 7168, 2048}, /* DeepSeek-V3 */
    {128, 4, 2880, 2880}, /* gpt-oss-120b */
};

/* A shape that several models share stands under the first. */
static const shape diffusion_shapes[] = {
    /* PixArt-sigma */
    {8, 1152, 256},
    {8, 1152, 1152},
    {8, 6912, 256},
    {300, 1152, 4096},
    {300, 1152, 1152},
    {1024, 3456, 1152},
    {1024, 1152, 1152},
    {449, 2304, 1152},
    {1024, 4608, 1152},
    {1024, 1152, 4608},
    {1024, 32, 1152},
    /* SD1.5 */
    {2, 1280, 320},
    {2, 1280, 1280},
    {2, 320, 1280},
    {4096, 320, 320},
    {77, 320, 768},
    {4096, 2560, 320},
    {4096, 320, 1280},
    {2, 640, 1280},
    {1024, 640, 640},
    {77, 640, 768},
    {1024, 5120, 640},
    {1024, 640, 2560},
    {256, 1280, 1280},
    {77, 1280, 768},
    {256, 10240, 1280},
    {256, 1280, 5120},
    {64, 1280, 1280},
    {64, 10240, 1280},
    {64, 1280, 5120},
    /* SDXL */
    {2, 1280, 2816},
    {4096, 640, 640},
    {77, 640, 2048},
    {4096, 5120, 640},
    {4096, 640, 2560},
    {1024, 1280, 1280},
    {77, 1280, 2048},
    {1024, 10240, 1280},
    {1024, 1280, 5120},
    /* SD3 */
    {2, 1536, 256},
    {2, 1536, 1536},
    {2, 1536, 2048},
    {333, 1536, 4096},
    {2, 9216, 1536},
    {4096, 1536, 1536},
    {333, 1536, 1536},
    {4096, 6144, 1536},
    {4096, 1536, 6144},
    {333, 6144, 1536},
    {333, 1536, 6144},
    {2, 3072, 1536},
    {4096, 64, 1536},
    /* DiT */
    {4, 1152, 256},
    {4, 1152, 1152},
    {4, 6912, 1152},
    {4, 2304, 1152}};

/* Narrows UTF-16, which Windows tools write, in place. All that matters in a list is ASCII. */
static size_t narrow_utf16(char *text, size_t bytes) {
    bool little = !strncmp(text, "\xFF\xFE", 2);
    if (!little && strncmp(text, "\xFE\xFF", 2) != 0) return bytes;
    size_t length = 0;
    for (size_t i = 2; i + 1 < bytes; i += 2) {
        unsigned unit = (unsigned char)text[i + little] * 256U + (unsigned char)text[i + !little];
        text[length++] = (char)(unit < 128 ? unit : unit == 0xD7 ? 'x' : unit == 0xA0 ? ' ' : '?');
    }
    text[length] = 0;
    return length;
}

static nmm_status read_shapes(const char *name, FILE *file, shape_list *list) {
    char *text = temporary(MAX_FILE_BYTES + 1, 1);
    size_t bytes = fread(text, 1, MAX_FILE_BYTES, file);
    if (ferror(file)) return FAIL(NMM_IO_FAILED, "cannot read %s: %s", name, strerror(errno));
    if (bytes == MAX_FILE_BYTES)
        return REFUSE("%s is too large; a list of shapes must be under 16 MiB", name);
    bytes = narrow_utf16(text, bytes);
    if (strlen(text) != bytes) return REFUSE("%s is not text; save it as CSV", name);
    return parse_shapes(name, text, list);
}

static void add_moe_shapes(shape_list *list) {
    for (int i = 0; i < COUNT_OF(moe_models); i++) {
        int64_t hidden = moe_models[i].hidden, width = moe_models[i].width;
        for (int j = 0; j < COUNT_OF(moe_batches); j++) {
            int64_t m = moe_batches[j] * moe_models[i].picks;
            add_shape(list, (shape){m, 2 * width, hidden, moe_models[i].experts});
            add_shape(list, (shape){m, hidden, width, moe_models[i].experts});
        }
    }
}

nmm_status load_shapes(const char *name, shape_list *list) {
    if (!strcmp(name, "moe")) {
        add_moe_shapes(list);
        return NMM_OK;
    }
    if (!strcmp(name, "llm")) {
        for (int i = 0; i < COUNT_OF(llm_layers); i++)
            for (int j = 0; j < COUNT_OF(llm_batches); j++)
                add_shape(list, (shape){llm_batches[j], llm_layers[i].n, llm_layers[i].k});
        return NMM_OK;
    }
    if (!strcmp(name, "diffusion")) {
        for (int i = 0; i < COUNT_OF(diffusion_shapes); i++) add_shape(list, diffusion_shapes[i]);
        return NMM_OK;
    }
    if (!strcmp(name, "-")) return read_shapes("standard input", stdin, list);
    FILE *file = fopen(name, "rb");
    if (!file)
        return FAIL(NMM_IO_FAILED,
                    "cannot read %s: %s; --shapes takes llm, diffusion, moe or a file", name,
                    strerror(errno));
    nmm_status status = read_shapes(name, file, list);
    fclose(file);
    return status;
}
