// The integer product, for every format and every SIMD instruction set.
//
// Registers hold the integer sums of one group, for BLOCK_VECS vectors of rows by up to block_tokens() tokens. A step
// takes one quad: it unpacks the codes once, and per token broadcasts four activations and adds their dot products. At
// the group's end the sums are scaled and added to the outputs, which stay in L1.
//
// The instruction set supplies dot_begin(), dot_add() and dot_end(), which take a group from its header's `start` to
// the bits of BQ_ROUNDER + n. They are told the packing that unpacking would give, which bounds the codes.
#pragma once

#include "core/numbers.h"
#include "kernels/generic/codes.h"

enum { BLOCK_WORDS = BLOCK_VECS * WORDS_PER_VEC, BLOCK_ROWS = BLOCK_VECS * BQ_LANES, MOST_WAYS = 2 };

typedef struct {
    words of[MOST_WAYS][BQ_TILE_TOKENS][BLOCK_WORDS];
} group_sums;

// What a kernel is compiled for. Every field is a constant.
typedef struct {
    bq_packing packing;
    bool streams; // the weights come from memory
    int tokens;
} int_shape;

// One group of weights, for one block of rows.
typedef struct {
    const uint8_t *scales, *factors;
    size_t factors_bytes; // 0 in a format of one level
} weight_group;

// The rarer packings get fewer kernels, which halves the time to compile.
BQ_INLINE int most_tokens(bq_packing packing) {
    const bool rare = packing == BQ_TRITS || packing == BQ_BINARY || packing == BQ_LEVELS || packing == BQ_5_BITS;
    return bq_min(block_tokens(packing), rare ? 6 : BQ_TILE_TOKENS);
}

// With few tokens, odd quads get sums of their own, or each dot instruction would wait for the last. That also lets odd
// 2-bit codes stay where they are in their nibbles, four times too large, which saves two shifts in three.
BQ_INLINE int ways_of(int_shape shape) {
    const bool fits = SUMS_ARE_32_BITS && MOST_WAYS * shape.tokens <= block_tokens(shape.packing);
    return fits && (shape.tokens <= 2 || shape.packing == BQ_2_BITS) ? MOST_WAYS : 1;
}

BQ_INLINE int odd_quad_shift(int_shape shape) { return shape.packing == BQ_2_BITS && ways_of(shape) > 1 ? 2 : 0; }

BQ_INLINE void add_run(group_sums *sums, const uint8_t *run, const uint8_t *inputs, int pitch, int_shape shape) {
    BQ_UNROLL for (int quad = 0; quad < bq_run_columns(shape.packing) / 4; quad++) {
        const int way = quad % ways_of(shape);
        words codes[BLOCK_WORDS];
        BQ_UNROLL for (int w = 0; w < BLOCK_WORDS; w++) {
            const uint8_t *lanes = run + w * sizeof(words);
            codes[w] = odd_quad_shift(shape) ? field(lanes, quad, 2, 2 * way) : quad_codes(lanes, shape.packing, quad);
        }
        BQ_UNROLL for (int t = 0; t < shape.tokens; t++) {
            const uint8_t *chunk = inputs + (quad / 4 * pitch + t) * BQ_CHUNK_COLUMNS;
            BQ_UNROLL for (int w = 0; w < BLOCK_WORDS; w++) {
                sums->of[way][t][w] =
                    dot_add(sums->of[way][t][w], codes[w], chunk, quad % 4, bq_unpacked(shape.packing));
            }
        }
    }
}

BQ_INLINE vec finished_sum(const group_sums *sums, int token, int v, int32_t start, int_shape shape) {
    typedef int32_t signed_words __attribute__((vector_size(sizeof(words))));
    words parts[WORDS_PER_VEC];
    BQ_UNROLL for (int part = 0, w = v * WORDS_PER_VEC; part < WORDS_PER_VEC; part++, w++) {
        parts[part] = dot_end(sums->of[0][token][w], start, bq_unpacked(shape.packing));
        if (ways_of(shape) > 1) parts[part] += (words)((signed_words)sums->of[1][token][w] >> odd_quad_shift(shape));
    }
    return vec_from_words(parts);
}

// A group's scales for `part` 0, its minima for 1.
BQ_INLINE vec group_floats(const weight_group *weights, int part, int v) {
    vec of_block = vec_load_f16(weights->scales + part * BQ_PANEL_SCALE_BYTES + 2 * BQ_LANES * v);
    if (!weights->factors_bytes) return of_block;
    return vec_mul(of_block, vec_load_i8(weights->factors + part * weights->factors_bytes + BQ_LANES * v));
}

// A sum's bits are the float BQ_ROUNDER + n. A scale times BQ_ROUNDER is exact, so one FMA gives n * scale.
BQ_INLINE void scale_sums(float *out, size_t out_pitch, const group_sums *sums, const weight_group *weights,
                          const bq_group_header *headers, bool minima, int_shape shape) {
    BQ_UNROLL for (int v = 0; v < BLOCK_VECS; v++) {
        vec scale = group_floats(weights, 0, v), excess = vec_mul(scale, vec_set(-BQ_ROUNDER));
        vec minimum = minima ? group_floats(weights, 1, v) : scale;
        BQ_UNROLL for (int t = 0; t < shape.tokens; t++) {
            vec sum = finished_sum(sums, t, v, minima ? BQ_ROUNDER_BITS : headers[t].start, shape);
            vec product = vec_fma(sum, scale, excess);
            if (minima) product = vec_fma(minimum, vec_set(headers[t].sum), product);
            float *at = out + t * out_pitch + v * BQ_LANES;
            vec_store(at, vec_fma(product, vec_set(headers[t].scale), vec_load(at)));
        }
    }
}

// clang-format off
#define NO_OFFSET {.start = BQ_ROUNDER_BITS}
static const bq_group_header PLAIN_STARTS[BQ_TILE_TOKENS] = {NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET,
    NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET, NO_OFFSET};
// clang-format on

// Tokens [first, first + tokens) of the tile.
BQ_INLINE void int_block(const bq_int_tile *tile, int first, bq_packing packing, bool streams, int tokens) {
    if (tokens > most_tokens(packing)) return;
    const int_shape shape = {packing, streams, tokens};
    const bq_format format = tile->format;
    const bool minima = bq_may_have_minima(packing) && format.minima;
    const int pitch = most_tokens(packing) == BQ_TILE_TOKENS ? tokens : tile->tokens;
    const size_t codes_at = bq_codes_at(format), factors_at = bq_scale_factors_at(format);
    const size_t factors_bytes = bq_may_be_two_level(packing) ? bq_factors_bytes(format) : 0,
                 out_pitch = tile->out_pitch;
    const size_t run_bytes = bq_run_lines(packing) * BQ_QUAD_BYTES, input_bytes = (size_t)format.group * pitch;
    const size_t group_bytes = format.group / bq_run_columns(packing) * run_bytes;
    const uint8_t *codes = tile->weights, *inputs = tile->activations, *ahead = tile->ahead;
    const uint8_t *block = codes;
    float *const out = tile->out + first * out_pitch;

    for (size_t groups = tile->groups, factor = factors_bytes; groups; groups--, factor += BQ_PANEL_ROWS) {
        if (factor >= factors_bytes) {
            block = codes, factor = 0;
            do {
                if (streams) __builtin_prefetch(codes + BQ_PREFETCH_BYTES, 0, 2);
            } while ((codes += 64) < block + codes_at);
        }
        const bq_group_header *headers = (const bq_group_header *)(inputs + input_bytes) + first;
        const bq_group_header *starts = minima ? PLAIN_STARTS : headers;
        for (int row = 0; row < BQ_PANEL_ROWS; row += BLOCK_ROWS) {
            group_sums sums;
            BQ_UNROLL for (int t = 0; t < tokens; t++) {
                BQ_UNROLL for (int w = 0; w < BLOCK_WORDS; w++) {
                    sums.of[0][t][w] = dot_begin(starts[t].start, bq_unpacked(packing));
                    sums.of[1][t][w] = (words){0};
                }
            }
            const uint8_t *run = codes + 4 * row, *chunk = inputs + first * BQ_CHUNK_COLUMNS;
            do {
                if (!streams) __builtin_prefetch(ahead, 0, 2), ahead += 4 * BLOCK_ROWS / 2;
                BQ_UNROLL for (size_t at = 0; streams && at < run_bytes; at += BQ_QUAD_BYTES * BQ_LANES / BLOCK_ROWS) {
                    __builtin_prefetch(run + at + BQ_PREFETCH_BYTES, 0, 2);
                }
                add_run(&sums, run, chunk, pitch, shape);
                run += run_bytes, chunk += bq_run_columns(packing) * pitch;
            } while (chunk < inputs + input_bytes);

            const weight_group weights = {.scales = block + 2 * row,
                                          .factors = block + factors_at + factor + row,
                                          .factors_bytes = factors_bytes};
            if (minima)
                scale_sums(out + row, out_pitch, &sums, &weights, headers, true, shape);
            else
                scale_sums(out + row, out_pitch, &sums, &weights, headers, false, shape);
        }
        codes += group_bytes, inputs += input_bytes + pitch * sizeof *headers;
    }
}

typedef void int_kernel(const bq_int_tile *tile, int first);

// A function for each shape, since the compiler allocates registers badly in a large one.
#define DEFINE_KERNEL(tokens, name, packing, streams)                                                                  \
    static void name##_##tokens(const bq_int_tile *tile, int first) {                                                  \
        int_block(tile, first, packing, streams, tokens);                                                              \
    }
#define NAME_KERNEL(tokens, name) name##_##tokens,
#define DEFINE_KERNELS(name, packing, streams)                                                                         \
    BQ_EACH_TO_12(DEFINE_KERNEL, name, packing, streams)                                                               \
    static int_kernel *const name[] = {NULL, BQ_EACH_TO_12(NAME_KERNEL, name)};

DEFINE_KERNELS(stream_binary, BQ_BINARY, true)
DEFINE_KERNELS(stream_trits, BQ_TRITS, true)
DEFINE_KERNELS(stream_2_bits, BQ_2_BITS, true)
DEFINE_KERNELS(stream_4_bits, BQ_4_BITS, true)
DEFINE_KERNELS(stream_levels, BQ_LEVELS, true)
DEFINE_KERNELS(stream_5_bits, BQ_5_BITS, true)
DEFINE_KERNELS(stream_6_bits, BQ_6_BITS, true)
DEFINE_KERNELS(stream_bytes, BQ_BYTES, true)
DEFINE_KERNELS(cached_bytes, BQ_BYTES, false)
DEFINE_KERNELS(cached_small_bytes, BQ_SMALL_BYTES, false)
DEFINE_KERNELS(cached_medium_bytes, BQ_MEDIUM_BYTES, false)

// By the number of tokens.
static int_kernel *const *kernels_for(const bq_int_tile *tile) {
    switch (tile->format.packing) {
    case BQ_BINARY: return stream_binary;
    case BQ_TRITS: return stream_trits;
    case BQ_2_BITS: return stream_2_bits;
    case BQ_4_BITS: return stream_4_bits;
    case BQ_LEVELS: return stream_levels;
    case BQ_5_BITS: return stream_5_bits;
    case BQ_6_BITS: return stream_6_bits;
    case BQ_SMALL_BYTES: return SUMS_ARE_32_BITS ? cached_medium_bytes : cached_small_bytes;
    case BQ_MEDIUM_BYTES: return cached_medium_bytes;
    default: return tile->ahead ? cached_bytes : stream_bytes;
    }
}

static void int_tile(const bq_int_tile *tile) {
    int_kernel *const *kernels = kernels_for(tile);
    const int most = most_tokens(tile->format.packing);
    if (tile->tokens <= most) {
        kernels[tile->tokens](tile, 0);
        return;
    }
    // The tokens take several passes, so streamed weights come in pieces that stay in L1 between them.
    const int share = bq_ceil_div(tile->tokens, bq_ceil_div(tile->tokens, most));
    const int piece_groups = tile->ahead ? tile->groups : BQ_LARGEST_BLOCK / tile->format.group;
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
