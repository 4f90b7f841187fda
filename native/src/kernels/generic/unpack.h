// Widens ternary weights once for a large batch. Plain loops, which the compiler vectorises for each instruction set.
#pragma once

#include <string.h>

static void unpack(uint8_t *restrict out, const uint8_t *restrict panel, int group, int groups) {
    for (int g = 0; g < groups; g++) {
        memcpy(out, panel, BQ_PANEL_SCALE_BYTES);
        out += BQ_PANEL_SCALE_BYTES, panel += BQ_PANEL_SCALE_BYTES;
        for (int column = 0; column < group; column += BQ_CHUNK_COLUMNS, panel += BQ_QUAD_BYTES)
            BQ_UNROLL for (int quad = 0; quad < 4; quad++, out += BQ_QUAD_BYTES) {
                for (int row = 0; row < BQ_PANEL_ROWS; row++)
                    ((uint32_t *)out)[row] = ((const uint32_t *)panel)[row] >> 2 * quad & 0x03030303;
            }
    }
}
