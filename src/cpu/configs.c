/* The blockings that a product may run with. */
#include <stdio.h>

#include "base/error.h"
#include "cpu/cpu.h"

#define SMALL_PANEL_M 64

static void add_config(config_list *list, const char *kind, config c) {
    (void)snprintf(c.name, sizeof c.name, "%s-m%d-n%d-k%d", kind, c.tile_m, c.tile_n, c.tile_k);
    c.split_k = 1;
    list->items[list->count++] = c;
}

/* Within a kind, the config that usually wins comes first. */
void cpu_list_configs(nmm_context *context, const problem *p, config_list *list) {
    static const int stream_ns[] = {MAX_STREAM_BLOCKS * BLOCK_ROWS, BLOCK_ROWS};
    static const struct {
        int m, cols;
    } panels[] = {{MAX_PANEL_M, 2 * BLOCK_COLS},
                  {MAX_PANEL_M, BLOCK_COLS},
                  {MAX_PANEL_M, MAX_PANEL_COLS},
                  {SMALL_PANEL_M, BLOCK_COLS}};
    /* Each pass decodes the weight afresh, which costs little only for integers. */
    int most_stream_m = multiplies_integers(&p->layout) ? 2 * STREAM_M : STREAM_M;
    int64_t m = workload_of(p).m;
    list->count = 0;
    for (int i = 0; i < COUNT_OF(stream_ns); i++) {
        add_config(list, "stream",
                   (config){.tile_m = STREAM_M,
                            .tile_n = stream_ns[i],
                            .tile_k = BLOCK_COLS,
                            .suits_m = m <= most_stream_m,
                            .variant = VARIANT_STREAM});
    }
    int col_bytes = kernels_of(context)->find_tile_kernels(&p->layout).panel_col_bytes;
    for (int i = 0; i < COUNT_OF(panels); i++) {
        if (panels[i].cols * col_bytes > MAX_PANEL_BYTES) continue;
        if (p->layout.has_offsets && panels[i].cols > BLOCK_COLS) continue; /* see offsets.h */
        add_config(list, "panel",
                   (config){.tile_m = panels[i].m,
                            .tile_n = BLOCK_ROWS,
                            .tile_k = panels[i].cols,
                            .suits_m = m > (panels[i].m < MAX_PANEL_M ? panels[i].m : STREAM_M / 2),
                            .variant = VARIANT_PANELS});
    }
}

int cpu_default_config(nmm_context *context, const problem *p, const config_list *list) {
    (void)context;
    int variant = workload_of(p).m <= STREAM_M ? VARIANT_STREAM : VARIANT_PANELS, index = 0;
    while (list->items[index].variant != variant) index++;
    return index;
}
