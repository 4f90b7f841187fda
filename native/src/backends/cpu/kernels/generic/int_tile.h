// Compiles int_block.h for each shape, and cuts a tile into the blocks that fit the registers.
#pragma once

#include "backends/cpu/kernels/generic/int_block.h"

// ---- Weights in memory ----

// The rarer packings get fewer kernels, which saves a third of the time to compile.
BQ_INLINE int streamed_tokens(bq_packing packing, bool minima) {
    const bool common = (packing == BQ_2_BITS && !minima) || packing == BQ_4_BITS || packing >= BQ_6_BITS;
    return bq_min(block_tokens(packing), common ? BQ_TILE_TOKENS : 6);
}

typedef void streamed_kernel(const bq_int_tile *tile, int first_token);

// A table by the number of tokens. Each is a function, since the compiler allocates registers badly in a large one.
#define KERNEL_NAME(tokens, name) name##_##tokens,
#define STREAMED_KERNEL(tokens, name, packing, minima)                                                                 \
    static void name##_##tokens(const bq_int_tile *tile, int first_token) {                                            \
        if (tokens <= streamed_tokens(packing, minima))                                                                \
            streamed_block(tile, first_token, (int_shape){packing, minima, true, false, BLOCK_VECS, tokens});          \
    }
#define STREAMED_KERNELS(name, packing, minima)                                                                        \
    BQ_EACH_TO_12(STREAMED_KERNEL, name, packing, minima)                                                              \
    static streamed_kernel *const name[] = {NULL, BQ_EACH_TO_12(KERNEL_NAME, name)};

STREAMED_KERNELS(streamed_binary, BQ_BINARY, false)
STREAMED_KERNELS(streamed_trits, BQ_TRITS, false)
STREAMED_KERNELS(streamed_2_bits, BQ_2_BITS, false)
STREAMED_KERNELS(streamed_2_bits_minima, BQ_2_BITS, true)
STREAMED_KERNELS(streamed_3_bits, BQ_3_BITS, false)
STREAMED_KERNELS(streamed_fp4, BQ_FP4, false)
STREAMED_KERNELS(streamed_4_bits, BQ_4_BITS, false)
STREAMED_KERNELS(streamed_4_bits_minima, BQ_4_BITS, true)
STREAMED_KERNELS(streamed_levels, BQ_LEVELS, false)
STREAMED_KERNELS(streamed_5_bits, BQ_5_BITS, false)
STREAMED_KERNELS(streamed_5_bits_minima, BQ_5_BITS, true)
STREAMED_KERNELS(streamed_6_bits, BQ_6_BITS, false)
STREAMED_KERNELS(streamed_bytes, BQ_BYTES, false)

static streamed_kernel *const *streamed_kernels(bq_format format) {
    switch (format.packing) {
    case BQ_BINARY: return streamed_binary;
    case BQ_TRITS: return streamed_trits;
    case BQ_2_BITS: return format.minima ? streamed_2_bits_minima : streamed_2_bits;
    case BQ_3_BITS: return streamed_3_bits;
    case BQ_FP4: return streamed_fp4;
    case BQ_4_BITS: return format.minima ? streamed_4_bits_minima : streamed_4_bits;
    case BQ_LEVELS: return streamed_levels;
    case BQ_5_BITS: return format.minima ? streamed_5_bits_minima : streamed_5_bits;
    case BQ_6_BITS: return streamed_6_bits;
    default: return streamed_bytes;
    }
}

// How many tokens a pass takes. Two passes share them evenly.
BQ_INLINE int pass_tokens(int tokens, int most) {
    return tokens <= 2 * most && tokens > most ? (tokens + 1) / 2 : most;
}

static void streamed_tile(const bq_int_tile *tile) {
    streamed_kernel *const *kernels = streamed_kernels(tile->format);
    const int share = pass_tokens(tile->tokens, streamed_tokens(tile->format.packing, tile->format.minima));
    for (int p = 0; tile->fresh && p < bq_max(tile->panels, 1); p++)
        for (int t = 0; t < tile->tokens; t++)
            EACH_OF (v, PANEL_VECS)
                vec_store(tile->out + p * tile->out_panel_pitch + t * tile->out_pitch + v * BQ_LANES, vec_set(0));
    if (tile->tokens <= share) {
        kernels[tile->tokens](tile, 0);
        return;
    }
    // The weights come in pieces that stay in cache between the passes.
    const int piece_groups = BQ_LARGEST_BLOCK / tile->format.group;
    const size_t piece_bytes = BQ_LARGEST_BLOCK / bq_block_columns(tile->format) * bq_block_bytes(tile->format);
    bq_int_tile piece = *tile;
    for (int left = tile->groups; left; left -= piece.groups) {
        piece.groups = bq_min(left, piece_groups);
        for (int first = 0; first < tile->tokens; first += share)
            kernels[bq_min(tile->tokens - first, share)](&piece, first);
        piece.weights += piece_bytes;
        piece.activations += piece.groups * bq_tile_group_bytes(tile->format.group, tile->tokens);
    }
}

// ---- Weights in cache ----
//
// Here loads and stores are what holds the dot instructions back. So where a block could take a whole tile of tokens,
// it takes half, and the other registers keep the outputs or, if groups are long and outputs are seldom touched, a
// second panel.

enum { CACHED_TOKENS = BQ_TILE_TOKENS / 2, HAS_SPARE_REGISTERS = BLOCK_VECS / PANEL_VECS };

BQ_INLINE int cached_tokens(bq_packing packing) { return bq_min(block_tokens(packing), CACHED_TOKENS); }

typedef void cached_kernel(const bq_int_tile *tile, int first_token, int panel, int row, const uint8_t **ahead,
                           size_t step);

#define CACHED_KERNEL(tokens, name, packing, minima, pair)                                                             \
    static void name##_##tokens(const bq_int_tile *tile, int first_token, int panel, int row, const uint8_t **ahead,   \
                                size_t step) {                                                                         \
        const int_shape shape = {packing, minima, false, HAS_SPARE_REGISTERS && !pair, BLOCK_VECS << pair, tokens};    \
        if (tokens <= cached_tokens(packing))                                                                          \
            cached_block(tile, first_token, panel, HAS_SPARE_REGISTERS ? 0 : row, ahead, step, shape);                 \
    }
#define CACHED_KERNELS(name, packing, minima, pair)                                                                    \
    BQ_EACH_TO_6(CACHED_KERNEL, name, packing, minima, pair)                                                           \
    static cached_kernel *const name[] = {NULL, BQ_EACH_TO_6(KERNEL_NAME, name)};

CACHED_KERNELS(cached_bytes, BQ_BYTES, false, false)
CACHED_KERNELS(cached_medium, BQ_MEDIUM_BYTES, false, false)
CACHED_KERNELS(cached_medium_minima, BQ_MEDIUM_BYTES, true, false)
CACHED_KERNELS(cached_small, BQ_SMALL_BYTES, false, false)
CACHED_KERNELS(cached_small_minima, BQ_SMALL_BYTES, true, false)
CACHED_KERNELS(cached_panel_pair, BQ_SMALL_BYTES, false, true)

static cached_kernel *const *cached_kernels(bq_format format) {
    if (format.packing == BQ_BYTES) return cached_bytes;
    if (format.packing == BQ_MEDIUM_BYTES || SUMS_ARE_32_BITS)
        return format.minima ? cached_medium_minima : cached_medium;
    return format.minima ? cached_small_minima : cached_small;
}

static void cached_tile(const bq_int_tile *tile) {
    const int panels = bq_max(tile->panels, 1);
    const bool pairs = HAS_SPARE_REGISTERS && panels % 2 == 0 && tile->format.group > BQ_Q8_GROUP;
    cached_kernel *const *kernels = pairs ? cached_panel_pair : cached_kernels(tile->format);
    const int share = pass_tokens(tile->tokens, cached_tokens(tile->format.packing));
    const int rows = (pairs ? MOST_VECS : BLOCK_VECS) * BQ_LANES;
    const int blocks = bq_ceil_div(tile->tokens, share) * panels * BQ_PANEL_ROWS / rows;
    const size_t step = (uint32_t)tile->ahead_bytes / (blocks * tile->groups * tile->format.group / BQ_CHUNK_COLUMNS);
    const uint8_t *ahead = tile->ahead;
    for (int row = 0; row < panels * BQ_PANEL_ROWS; row += rows)
        for (int first = 0; first < tile->tokens; first += share)
            kernels[bq_min(tile->tokens - first, share)](tile, first, row / BQ_PANEL_ROWS, row % BQ_PANEL_ROWS, &ahead,
                                                         step);
}

static void int_tile(const bq_int_tile *tile) { (tile->ahead ? cached_tile : streamed_tile)(tile); }
