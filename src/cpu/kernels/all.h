/* Every kernel, gathered into the table that KERNEL_SET names. */
#include "cpu/kernels/panels.h"
#include "cpu/kernels/stream_exact.h"
#include "cpu/kernels/stream_scaled.h"
#include "cpu/kernels/weights.h"

PORTABLE void stream(coding c, const product *p, tile t) {
    if (!c.integer && t.rows == 1 && p->fixed_order) {
        stream_scaled(c, 1, ORDER_CHAINS, p, t);
        return;
    }
    EACH(i, STREAM_M) {
        if (t.rows != i + 1) continue;
        if (c.integer && c.order == ORDER_BYTES && (c.bits == 8 || !p->layout->group))
            stream_exact(c, i + 1, p, t);
        else stream_scaled(c, i + 1, chains_for(c, i + 1), p, t);
    }
}

#define SPECIALIZE(name, ...)                                                                      \
    static void stream_##name(const product *p, tile t) { stream((coding){__VA_ARGS__}, p, t); }   \
    static void decode_##name(const product *p, const uint8_t *block, int vector, panel *out) {    \
        decode_panel((coding){__VA_ARGS__}, p, block, vector, out);                                \
    }                                                                                              \
    static void panels_##name(const product *p, tile t) { run_panels(decode_##name, p, t); }
EACH_CODING(SPECIALIZE)

static tile_kernels find_tile_kernels(const layout *l) {
#define TABLE_ROW(name, ...) {{__VA_ARGS__}, stream_##name, panels_##name},
    static const struct {
        coding coding;
        tile_kernel stream, panels;
    } table[] = {EACH_CODING(TABLE_ROW)};
    for (size_t i = 0; i < sizeof table / sizeof *table; i++) {
        coding c = table[i].coding;
        if (same_coding(c, coding_of(l)))
            return (tile_kernels){table[i].stream, table[i].panels, panel_col_bytes(c),
                                  TABLE_REACH};
    }
    return (tile_kernels){0};
}

const kernel_set KERNEL_SET = {run_rows, SHUFFLES_BYTES ? run_weight_rows : NULL, prepare_row,
                               find_tile_kernels};
