#include "cpu/expansion.h"

#include "portable/sparse.h"

void plan_expansion(const layout *l, expansion *e) {
    int stored_at[CHUNK_COLS];
    for (int stored = 0; stored < CHUNK_COLS; stored++)
        stored_at[stored_column(l, stored)] = stored;
    for (int col = 0; col < BLOCK_COLS; col++) {
        int stored = stored_at[col % CHUNK_COLS], i = stored % CELL_BYTES, quad = col / QUAD;
        half_expansion *half = &e->of[col / CHUNK_COLS][stored / CELL_BYTES];
        half->places_at[i] = (uint8_t)(quad / 2);
        for (int which = 0; which < 2; which++) {
            int bit = 4 * (quad % 2) + 2 * which, from = stored_at[(2 * quad + which) % CHUNK_COLS];
            half->kept[which].field[i] = (uint8_t)(3 << bit);
            half->kept[which].place[i] = (uint8_t)(col % QUAD << bit);
            half->kept[which].code_at[i] = (uint8_t)(from % CELL_BYTES);
            half->kept[which].is_high[i] = l->bits == 4 && from >= CELL_BYTES ? UINT8_MAX : 0;
        }
    }
}
