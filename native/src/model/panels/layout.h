// How weights and activations lie in memory for the integer products.
//
// Weights come in panels of 32 rows. A panel is a run of blocks, and a block is one group of columns or, in a
// two-level format, as many groups as make 256 columns:
//
//     [32] f16 scales | [32] f16 minima | [groups][32] i8 scale factors | [groups][32] i8 minimum factors | codes
//
// Only the first and last part are in every format. A group's scale is the block's times the group's factor, and so is
// its minimum. With 2-bit codes both factors share a byte, the minimum's above the scale's, with the top bit flipped.
// A weight is (code - offset) * scale + minimum.
//
// Codes lie in lines of [32 rows][4 columns] bytes. Four neighbouring columns are a quad, and a line holds as many
// quads as its bytes have room for, from the low bits up. So a 32-bit lane holds four weights of one row. A dot
// instruction against four broadcast activations advances a whole vector of rows, and no sum ever crosses lanes.
//
// Activations come in tiles of up to 12 tokens. A tile is a run of groups:
//
//     one chunk per 16 columns: [tokens][16] int8 | [tokens] bq_group_header
//
// An output is defined as follows, for every instruction set and tile shape. Per group in ascending order, with n the
// exact integer dot product of the activations and the codes less their offset:
//
//     product = n * scale
//     product = fma(minimum, sum of the activations, product)      if the format has minima
//     out = fma(product, activation scale, out)
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BQ_LANES = 16,
    BQ_PANEL_ROWS = 32,
    BQ_TILE_TOKENS = 12,
    BQ_CHUNK_COLUMNS = 16,
    BQ_PANEL_SCALE_BYTES = 2 * BQ_PANEL_ROWS,
    BQ_QUAD_BYTES = 4 * BQ_PANEL_ROWS, // one line of codes
    BQ_Q8_GROUP = 32,
    BQ_LARGEST_GROUP = 128,
    BQ_LARGEST_BLOCK = 256,
    BQ_Q8_OFFSET = 128,
    // Of BQ_LARGEST_BLOCK columns. No format has more than one byte of scales for eight weights.
    BQ_UNPACKED_PANEL_BYTES = BQ_LARGEST_BLOCK * BQ_PANEL_ROWS * 9 / 8,
};

// How codes are packed. A run is the fewest whole chunks that fill whole lines.
typedef enum {
    BQ_UNQUANTIZED,
    BQ_BINARY, // 1 bit, for the codes 0 and 2
    BQ_TRITS,  // 5 base-3 digits a byte; see bq_trits_byte()
    BQ_2_BITS, // in groups of up to 128
    BQ_3_BITS, // a run's low 2 bits, then half a line of third bits, in which rows 16 to 31 take the high nibbles
    BQ_4_BITS, // in groups of up to 32
    BQ_LEVELS, // 4 bits that pick one of bq_levels()
    BQ_FP4,    // the same
    BQ_5_BITS, // a run's low 4 bits, then its fifth bits
    BQ_6_BITS, // a run's low 4 bits, then its high 2
    BQ_BYTES,  // with the offset 128
    // What unpacking makes of narrower codes. Knowing that they are small saves work where there is no dot instruction.
    BQ_SMALL_BYTES,  // a group's codes add up to at most 512
    BQ_MEDIUM_BYTES, // each is below 128
} bq_packing;

typedef struct {
    bq_packing packing;
    int offset, group;
    bool minima; // if and only if the offset is 0
    bool two_level;
} bq_format;

#define BQ_Q8_FORMAT ((bq_format){.packing = BQ_BYTES, .offset = BQ_Q8_OFFSET, .group = BQ_Q8_GROUP})

// Of a panel that is not quantised.
typedef enum { BQ_ELEMENT_F32, BQ_ELEMENT_F16, BQ_ELEMENT_BF16, BQ_ELEMENT_I8 } bq_element;

static inline size_t bq_element_bytes(bq_element type) {
    return type == BQ_ELEMENT_F32 ? 4 : type == BQ_ELEMENT_I8 ? 1 : 2;
}

// The unevenly spaced codes that a packing's 4 bits stand for, or NULL.
static inline const uint8_t *bq_levels(bq_packing packing) {
    static const uint8_t iq4[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    static const uint8_t fp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}; // doubled, plus 12
    return packing == BQ_LEVELS ? iq4 : packing == BQ_FP4 ? fp4 : NULL;
}

// Adding this rounds a small float to an integer and leaves that integer in the low bits. In the other direction,
// adding an integer n to its bits gives the float BQ_ROUNDER + n with no conversion.
#define BQ_ROUNDER 0x1.8p23f
enum { BQ_ROUNDER_BITS = 0x4B400000 };

typedef struct {
    float scale;
    union {
        // The bits of BQ_ROUNDER, less the weights' offset times the group's sum. Dot products of the stored, unsigned
        // codes start from here, and so end as the float BQ_ROUNDER + n.
        int32_t start;
        float sum; // in its place if the offset is 0
    };
} bq_group_header;

static inline size_t bq_tile_group_bytes(int group, int tokens) {
    return (size_t)tokens * (group + sizeof(bq_group_header));
}

static inline int bq_run_columns(bq_packing packing) {
    return packing == BQ_TRITS ? 128 : packing == BQ_BINARY || packing == BQ_5_BITS ? 32 : BQ_CHUNK_COLUMNS;
}

static inline int bq_run_bytes(bq_packing packing) {
    switch (packing) {
    case BQ_BINARY:
    case BQ_2_BITS: return BQ_QUAD_BYTES;
    case BQ_3_BITS: return 3 * BQ_QUAD_BYTES / 2;
    case BQ_4_BITS:
    case BQ_LEVELS:
    case BQ_FP4: return 2 * BQ_QUAD_BYTES;
    case BQ_6_BITS: return 3 * BQ_QUAD_BYTES;
    case BQ_5_BITS: return 5 * BQ_QUAD_BYTES;
    case BQ_TRITS: return 7 * BQ_QUAD_BYTES;
    default: return 4 * BQ_QUAD_BYTES;
    }
}

static inline bq_packing bq_unpacked(bq_packing packing) {
    switch (packing) {
    case BQ_BINARY:
    case BQ_TRITS:
    case BQ_2_BITS:
    case BQ_3_BITS:
    case BQ_4_BITS: return BQ_SMALL_BYTES;
    case BQ_FP4:
    case BQ_5_BITS:
    case BQ_6_BITS: return BQ_MEDIUM_BYTES;
    case BQ_LEVELS: return BQ_BYTES;
    default: return packing;
    }
}

// No type asks for more, so no kernel is compiled for more.
static inline bool bq_may_be_two_level(bq_packing packing, bool minima) {
    return minima || (packing >= BQ_3_BITS && packing != BQ_FP4);
}

// True of 2-bit codes with minima, also when they are unpacked.
static inline bool bq_shares_factors(bq_format format) { return format.minima && format.group == BQ_CHUNK_COLUMNS; }

static inline int bq_block_columns(bq_format format) { return format.two_level ? BQ_LARGEST_BLOCK : format.group; }

// Where the parts of a block begin.
static inline size_t bq_scale_factors_at(bq_format format) { return BQ_PANEL_SCALE_BYTES << format.minima; }

static inline size_t bq_factors_bytes(bq_format format) {
    return format.two_level ? BQ_LARGEST_BLOCK * BQ_PANEL_ROWS >> __builtin_ctz(format.group) : 0;
}

static inline size_t bq_minimum_factors_at(bq_format format) {
    return bq_scale_factors_at(format) + (bq_shares_factors(format) ? 0 : bq_factors_bytes(format));
}

static inline size_t bq_codes_at(bq_format format) {
    return bq_scale_factors_at(format) + (bq_factors_bytes(format) << (format.minima && !bq_shares_factors(format)));
}

static inline size_t bq_block_bytes(bq_format format) {
    size_t runs = bq_block_columns(format) / bq_run_columns(format.packing);
    return bq_codes_at(format) + runs * bq_run_bytes(format.packing);
}

// Five digits, the first worth 81, as a base-3 fraction of 256, less 128. Read as a signed byte, its first digit is 0
// below -42 and 2 above 42. Multiplying it by 3 brings up the next.
static inline uint8_t bq_trits_byte(int digits) { return (uint8_t)((digits * 256 + 242) / 243 - 128); }
