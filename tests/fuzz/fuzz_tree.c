/* A tree's file. One that is taken must then choose among its own configs. */
#include "fuzz.h"
#include "tune/tree.h"

static void fuzz(const char *bytes, size_t count) {
    static tree t;
    if (!accepted(parse_tree("fuzz", bytes, count, &t))) return;
    config *configs = temporary((size_t)t.entry_count, sizeof *configs);
    for (int i = 0; i < t.entry_count; i++) {
        configs[i] = (config){.tile_m = 8, .tile_n = 64, .tile_k = 128, 1, .suits_m = true};
        memcpy(configs[i].name, t.entries[i].name, NMM_NAME_BYTES);
    }
    const extent sizes[] = {{1, 1, 1, 1}, {16, 4096, 4096, 132}, {0x1p30, 0x1p9, 0x1p24, 1}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        int chosen = tree_choose(&t, sizes[i], configs, t.entry_count);
        EXPECT(chosen >= 0 && chosen < t.entry_count);
        tree_rank(&t, sizes[i], configs, t.entry_count);
    }
}
