// How weights and activations lie in memory for the integer products.
//
// Weights come in panels of 32 rows. A panel is a run of groups, each covering `group` columns:
//
//     32 f16 scales | one chunk per 16 columns
//     8-bit chunk:  [4 quads][32 rows][4 columns]   bytes, each the weight + 128
//     2-bit chunk:  [32 rows][4 columns]            bytes; bits 2q and 2q + 1 hold the weight + 1 of quad q
//
// So a 32-bit lane holds four weights of one row. A dot instruction against four broadcast activations advances a
// whole vector of rows, and no sum ever crosses lanes.
//
// Activations come in tiles of up to 12 tokens. A tile is a run of groups too:
//
//     one chunk per 16 columns: [tokens][16] int8 | [tokens] bq_group_header
//
// An output is defined as follows, for every instruction set and tile shape. Per group in ascending order, with n the
// exact integer dot product:   out = fma(n * weight scale, activation scale, out)
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    BQ_LANES = 16,
    BQ_PANEL_ROWS = 32,
    BQ_TILE_TOKENS = 12,
    BQ_CHUNK_COLUMNS = 16,
    BQ_PANEL_SCALE_BYTES = 2 * BQ_PANEL_ROWS,
    BQ_QUAD_BYTES = 4 * BQ_PANEL_ROWS,
    BQ_Q8_GROUP = 32,
    BQ_LARGEST_GROUP = 128,
    BQ_Q8_OFFSET = 128,
    BQ_TERNARY_OFFSET = 1,
};

// Adding this rounds a small float to an integer and leaves that integer in the low bits. In the other direction,
// adding an integer n to its bits gives the float BQ_ROUNDER + n with no conversion.
#define BQ_ROUNDER 0x1.8p23f

typedef struct {
    float scale;
    // The bits of BQ_ROUNDER, less the weights' offset times the group's sum. Dot products of the stored, unsigned
    // weights start from here, and so end as the float BQ_ROUNDER + n.
    int32_t start;
} bq_group_header;

static inline size_t bq_panel_group_bytes(int group, int bits) {
    return BQ_PANEL_SCALE_BYTES + (size_t)BQ_PANEL_ROWS * group * bits / 8;
}

static inline size_t bq_tile_group_bytes(int group, int tokens) {
    return (size_t)tokens * (group + sizeof(bq_group_header));
}

// The stored, unsigned code of one weight in a panel's group.
static inline int bq_panel_code(const uint8_t *group, int bits, unsigned row, unsigned column) {
    const uint8_t *byte = group + BQ_PANEL_SCALE_BYTES + 4 * row + column % 4;
    return bits == 8 ? byte[column / 4 * BQ_QUAD_BYTES] : byte[column / 16 * BQ_QUAD_BYTES] >> 2 * (column / 4 % 4) & 3;
}
