// The product of weights in short groups and a large batch. Without a dot instruction there are too few registers to
// share a group's unpacking and scales among many tokens, so 16 rows are made ready once, and all tokens pass over
// them.
//
// Codes add up in 16 bits for as many quads as they can. Whole bytes go to avx2_byte_tile.h.
#pragma once

#include "backends/cpu/kernels/avx2_byte_tile.h"

// What a kernel is compiled for. Every field is a constant.
typedef struct {
    int group;
    int narrow_quads; // how many add up in 16 bits
    bool minima;
} long_shape;

// One group of 16 rows.
typedef struct {
    vec scale, excess, minimum;
    words codes[][WORDS_PER_VEC];
} ready_group;

BQ_INLINE size_t ready_bytes(long_shape shape) { return sizeof(ready_group) + shape.group / 4 * sizeof(vec); }

BQ_INLINE words pair_products(words a, words b) { return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
BQ_INLINE words pair_sums(words a, words b) { return (words)_mm256_add_epi16((__m256i)a, (__m256i)b); }
BQ_INLINE words words_set(uint32_t x) { return (words)_mm256_set1_epi32((int32_t)x); }

static void quantize_long(uint8_t *tile, int place, const float *x, int n, bq_format format) {
    if (bq_unpacked(format.packing) != BQ_BYTES)
        quantize(tile, place, BQ_LONG_TOKENS, x, n, format.group, format.offset);
    else
        for (int g = 0; g < n / BQ_Q8_GROUP; g++)
            quantize_flipped((flipped_inputs *)tile + g * BQ_LONG_TOKENS + place, x + g * BQ_Q8_GROUP);
}

BQ_INLINE void ready_codes(ready_group *out, const uint8_t *lanes, int row, int w, bq_packing packing,
                           long_shape shape) {
    const int run_quads = bq_run_columns(packing) / 4, run_bytes = bq_run_bytes(packing);
    BQ_UNROLL for (int quad = 0; quad < shape.group / 4; quad++) {
        out->codes[quad][w] = quad_codes(lanes + quad / run_quads * run_bytes, row, packing, quad % run_quads);
    }
}

BQ_INLINE void make_ready(uint8_t *ready, const bq_long_tile *tile, int row, bq_packing packing, long_shape shape) {
    const int_shape stored = {.packing = packing, .minima = shape.minima, .vecs = 1};
    const bq_int_tile panel = {.weights = tile->weights, .activations = tile->weights, .format = tile->format};
    int_cursor at = cursor_for(&panel, 0, stored);
    for (int g = tile->groups; g; g--, ready += ready_bytes(shape), next_group(&at)) {
        ready_group *out = (ready_group *)ready;
        BQ_UNROLL for (int w = 0; w < WORDS_PER_VEC; w++) {
            ready_codes(out, at.codes + 4 * row + w * sizeof(words), row, w, packing, shape);
        }
        out->scale = group_floats(&at, at.block, row, 0, 0, stored);
        out->excess = vec_mul(out->scale, vec_set(-BQ_ROUNDER));
        if (shape.minima) out->minimum = group_floats(&at, at.block, row, 0, 1, stored);
    }
}

typedef words long_sums[BQ_LONG_TOKENS][WORDS_PER_VEC];

#define EACH_LONG_TOKEN(t) BQ_UNROLL for (int t = 0; t < BQ_LONG_TOKENS; t++)
#define EACH_WORD(w) BQ_UNROLL for (int w = 0; w < WORDS_PER_VEC; w++)

// Adds the products of `quads` quads from `first` on.
BQ_INLINE void add_narrow(long_sums sums, const ready_group *weights, const uint8_t *inputs, int first, int quads) {
    long_sums halves;
    BQ_UNROLL for (int quad = first; quad < first + quads; quad++) {
        const uint8_t *fours = inputs + quad / 4 * BQ_LONG_TOKENS * BQ_CHUNK_COLUMNS + quad % 4 * 4;
        words codes[WORDS_PER_VEC];
        EACH_WORD (w) {
            codes[w] = weights->codes[quad][w];
            BQ_KEEP("+x", codes[w]);
        }
        EACH_LONG_TOKEN (t) {
            const words four = words_set(bq_read32(fours + t * BQ_CHUNK_COLUMNS));
            EACH_WORD (w) {
                const words pairs = (words)_mm256_maddubs_epi16((__m256i)codes[w], (__m256i)four);
                halves[t][w] = quad == first ? pairs : pair_sums(halves[t][w], pairs);
                BQ_KEEP("+x", halves[t][w]);
            }
        }
    }
    EACH_LONG_TOKEN (t)
        EACH_WORD (w) {
            sums[t][w] += pair_products(halves[t][w], words_set(0x00010001));
            BQ_KEEP("+x", sums[t][w]);
        }
}

BQ_INLINE void add_long_group(vec *out, const ready_group *weights, const uint8_t *inputs, long_shape shape) {
    const bq_group_header *headers = (const bq_group_header *)(inputs + BQ_LONG_TOKENS * shape.group);
    long_sums sums;
    EACH_LONG_TOKEN (t)
        EACH_WORD (w) sums[t][w] = words_set(shape.minima ? 0 : headers[t].start);
    BQ_UNROLL for (int quad = 0; quad < shape.group / 4; quad += shape.narrow_quads) {
        add_narrow(sums, weights, inputs, quad, shape.narrow_quads);
    }
    EACH_LONG_TOKEN (t) {
        vec product;
        if (shape.minima) { // there is no offset, so a conversion saves adding the start
            const vec n = {_mm256_cvtepi32_ps((__m256i)sums[t][0]), _mm256_cvtepi32_ps((__m256i)sums[t][1])};
            product = vec_fma(weights->minimum, vec_set(headers[t].sum), vec_mul(n, weights->scale));
        } else {
            product = vec_fma(vec_from_words(sums[t]), weights->scale, weights->excess);
        }
        out[t] = vec_fma(product, vec_set(headers[t].scale), out[t]);
    }
}

BQ_INLINE void long_tile_as(const bq_long_tile *tile, bq_packing packing, long_shape shape) {
    _Alignas(BQ_CACHE_LINE)
        uint8_t ready[BQ_LARGEST_BLOCK / BQ_CHUNK_COLUMNS * sizeof(ready_group) + BQ_LARGEST_BLOCK / 4 * sizeof(vec)];
    const size_t input_bytes = bq_long_group_bytes((bq_format){.packing = packing, .group = shape.group});
    const int blocks = PANEL_VECS * bq_ceil_div(tile->tokens, BQ_LONG_TOKENS);
    const size_t step = (uint32_t)tile->ahead_bytes / (blocks * tile->groups);
    const uint8_t *ahead = tile->ahead, *const end = ready + tile->groups * ready_bytes(shape);
    for (int row = 0; row < BQ_PANEL_ROWS; row += BQ_LANES) {
        make_ready(ready, tile, row, packing, shape);
        for (int first = 0; first < tile->tokens; first += BQ_LONG_TOKENS) {
            const uint8_t *inputs = tile->activations + first / BQ_LONG_TOKENS * tile->row_groups * input_bytes;
            float *stored = tile->out + first * tile->out_pitch + row;
            vec out[BQ_LONG_TOKENS];
            EACH_LONG_TOKEN (t)
                out[t] = !tile->fresh && first + t < tile->tokens ? vec_load(stored + t * tile->out_pitch) : vec_set(0);
            for (const uint8_t *group = ready; group < end; group += ready_bytes(shape), inputs += input_bytes) {
                __builtin_prefetch(ahead, 0, 2), ahead += step;
                add_long_group(out, (const ready_group *)group, inputs, shape);
            }
            EACH_LONG_TOKEN (t)
                if (first + t < tile->tokens) vec_store(stored + t * tile->out_pitch, out[t]);
        }
    }
}

// Each is a function, since the compiler allocates registers badly in a large one.
#define LONG_KERNEL(name, packing, ...)                                                                                \
    __attribute__((noinline)) static void name(const bq_long_tile *tile) {                                             \
        long_tile_as(tile, packing, (long_shape){__VA_ARGS__});                                                        \
    }
LONG_KERNEL(long_2_bits, BQ_2_BITS, 16, 4, true)
LONG_KERNEL(long_3_bits, BQ_3_BITS, 16, 4, false)
LONG_KERNEL(long_fp4, BQ_FP4, 32, 4, false)
LONG_KERNEL(long_4_bits, BQ_4_BITS, 32, 8, false)
LONG_KERNEL(long_4_bits_minima, BQ_4_BITS, 32, 8, true)
LONG_KERNEL(long_5_bits, BQ_5_BITS, 32, 4, false)
LONG_KERNEL(long_5_bits_minima, BQ_5_BITS, 32, 4, true)
LONG_KERNEL(long_6_bits, BQ_6_BITS, 16, 2, false)

static void long_tile(const bq_long_tile *tile) {
    switch (tile->format.packing) {
    case BQ_2_BITS: long_2_bits(tile); break;
    case BQ_3_BITS: long_3_bits(tile); break;
    case BQ_FP4: long_fp4(tile); break;
    case BQ_4_BITS: (tile->format.minima ? long_4_bits_minima : long_4_bits)(tile); break;
    case BQ_5_BITS: (tile->format.minima ? long_5_bits_minima : long_5_bits)(tile); break;
    case BQ_6_BITS: long_6_bits(tile); break;
    case BQ_LEVELS: long_levels(tile); break;
    default: long_bytes(tile);
    }
}
