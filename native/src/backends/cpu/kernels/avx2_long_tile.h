// The product of weights in short groups and a large batch. Without a dot instruction there are too few registers to
// share a group's unpacking and scales among many tokens, so 16 rows are made ready once, and all tokens pass over
// them.
//
// Narrow codes add up in 16 bits for as many quads as they can. On whole bytes vpmaddubsw would saturate, and every way
// round that takes four instructions for 32 multiply-adds. In 16-bit lanes, Winograd's inner product leaves only one
// of the four to the multipliers' ports:
//
//     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
//
// The last two terms belong to a row and to a token, so they are found once, and a group's sum starts from them.
#pragma once

#include "backends/cpu/kernels/generic/int_block.h"
#include "backends/cpu/kernels/generic/rows.h"

enum { MOST_QUADS = BQ_Q8_GROUP / 4 };

// What a kernel is compiled for. Every field is a constant.
typedef struct {
    int group;
    int narrow_quads; // how many add up in 16 bits; 0 for whole bytes
    bool minima;
} long_shape;

// One group of 16 rows.
typedef struct {
    vec scale, excess, minimum;
    words start[WORDS_PER_VEC];
    // Whole bytes take two entries a quad: its even columns in 16-bit lanes, and its odd ones.
    words codes[][WORDS_PER_VEC];
} ready_group;

BQ_INLINE size_t ready_bytes(long_shape shape) {
    return sizeof(ready_group) + shape.group / (shape.narrow_quads ? 4 : 2) * sizeof(vec);
}

// One group of activations for whole bytes, as pairs of 16-bit numbers.
typedef struct {
    int32_t even[BQ_LONG_TOKENS][MOST_QUADS], odd[BQ_LONG_TOKENS][MOST_QUADS];
    bq_group_header headers[BQ_LONG_TOKENS];
} wide_inputs;

BQ_INLINE words pair_products(words a, words b) { return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
BQ_INLINE words pair_sums(words a, words b) { return (words)_mm256_add_epi16((__m256i)a, (__m256i)b); }
BQ_INLINE words words_set(uint32_t x) { return (words)_mm256_set1_epi32((int32_t)x); }

BQ_INLINE void quantize_wide(wide_inputs *out, int place, const float *x) {
    struct {
        uint8_t codes[BQ_Q8_GROUP];
        bq_group_header header;
    } narrow;
    quantize_group((uint8_t *)&narrow, 0, 1, x, BQ_Q8_GROUP, BQ_Q8_OFFSET);
    const __m256i codes = _mm256_set_m128i(_mm_loadu_si128((const void *)(narrow.codes + BQ_CHUNK_COLUMNS)),
                                           _mm_loadu_si128((const void *)narrow.codes));
    const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(codes, 8), 8), odd = _mm256_srai_epi16(codes, 8);
    _mm256_storeu_si256((void *)out->even[place], even);
    _mm256_storeu_si256((void *)out->odd[place], odd);
    const __m256i products = _mm256_madd_epi16(even, odd);
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(products), _mm256_extracti128_si256(products, 1));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4E));
    narrow.header.start -= _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xB1)));
    out->headers[place] = narrow.header;
}

static void quantize_long(uint8_t *batch, int token, const float *x, int n, bq_format format) {
    const int place = token % BQ_LONG_TOKENS, groups = n / format.group;
    uint8_t *tile = batch + token / BQ_LONG_TOKENS * groups * bq_long_group_bytes(format);
    if (bq_unpacked(format.packing) != BQ_BYTES)
        quantize(tile, place, BQ_LONG_TOKENS, x, n, format.group, format.offset);
    else
        for (int g = 0; g < groups; g++) quantize_wide((wide_inputs *)tile + g, place, x + g * BQ_Q8_GROUP);
}

BQ_INLINE void ready_codes(ready_group *out, const uint8_t *lanes, int row, int w, bq_packing packing,
                           long_shape shape) {
    const int run_quads = bq_run_columns(packing) / 4, run_bytes = bq_run_bytes(packing);
    words start = {0};
    BQ_UNROLL for (int quad = 0; quad < shape.group / 4; quad++) {
        const words codes = quad_codes(lanes + quad / run_quads * run_bytes, row, packing, quad % run_quads);
        if (shape.narrow_quads) {
            out->codes[quad][w] = codes;
            continue;
        }
        const words even = codes & 0x00FF00FF, odd = (words)_mm256_srli_epi16((__m256i)codes, 8);
        out->codes[2 * quad][w] = even, out->codes[2 * quad + 1][w] = odd;
        start -= pair_products(even, odd);
    }
    if (!shape.narrow_quads) out->start[w] = start;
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

BQ_INLINE void sum_wide(long_sums sums, const ready_group *weights, const wide_inputs *inputs) {
    EACH_LONG_TOKEN (t)
        EACH_WORD (w) sums[t][w] = weights->start[w] + (uint32_t)inputs->headers[t].start;
    BQ_UNROLL for (int quad = 0; quad < MOST_QUADS; quad++) {
        EACH_LONG_TOKEN (t) {
            const words even = words_set(inputs->even[t][quad]), odd = words_set(inputs->odd[t][quad]);
            EACH_WORD (w) {
                sums[t][w] += pair_products(pair_sums(weights->codes[2 * quad][w], odd),
                                            pair_sums(weights->codes[2 * quad + 1][w], even));
                BQ_KEEP("+x", sums[t][w]);
            }
        }
    }
}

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
    const bq_group_header *headers;
    long_sums sums;
    if (shape.narrow_quads) {
        headers = (const bq_group_header *)(inputs + BQ_LONG_TOKENS * shape.group);
        EACH_LONG_TOKEN (t)
            EACH_WORD (w) sums[t][w] = words_set(shape.minima ? 0 : headers[t].start);
        BQ_UNROLL for (int quad = 0; quad < shape.group / 4; quad += shape.narrow_quads) {
            add_narrow(sums, weights, inputs, quad, shape.narrow_quads);
        }
    } else {
        headers = ((const wide_inputs *)inputs)->headers;
        sum_wide(sums, weights, (const wide_inputs *)inputs);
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
        uint8_t ready[BQ_LARGEST_BLOCK / BQ_Q8_GROUP * (sizeof(ready_group) + 2 * MOST_QUADS * sizeof(vec))];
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
            EACH_LONG_TOKEN (t) out[t] = first + t < tile->tokens ? vec_load(stored + t * tile->out_pitch) : vec_set(0);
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
LONG_KERNEL(long_levels, BQ_LEVELS, 32, 0, false)
LONG_KERNEL(long_bytes, BQ_BYTES, 32, 0, false)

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
