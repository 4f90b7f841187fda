// The integer product on one block of registers, for every format and every SIMD instruction set.
//
// Registers hold the integer sums of one group, for a few vectors of rows by a few tokens. A step takes one quad: it
// unpacks the codes once, and per token broadcasts four activations and adds their dot products. At the group's end the
// sums are scaled and added to the outputs.
//
// The instruction set supplies dot_begin(), dot_add() and dot_end(), which take a group from its header's `start` to
// the bits of BQ_ROUNDER + n. They are told the packing that unpacking would give, which bounds the codes. Its
// registers have room for BLOCK_VECS vectors by block_tokens() tokens.
#pragma once

#include "backends/cpu/kernels/generic/codes.h"
#include "backends/cpu/kernels/generic/math.h"
#include "core/numbers.h"

enum { PANEL_VECS = BQ_PANEL_ROWS / BQ_LANES, MOST_VECS = 2 * BLOCK_VECS, MOST_WAYS = 2 };

// What a kernel is compiled for. Every field is a constant.
typedef struct {
    bq_packing packing;
    bool minima;
    bool streams;       // the weights come from memory
    bool keeps_outputs; // in registers, from the first group to the last
    int vecs, tokens;
} int_shape;

// Where a kernel has got to, in the first rows and tokens of its block.
typedef struct {
    const uint8_t *block, *codes, *inputs;
    const bq_group_header *headers;
    size_t factor; // the group's place among the block's factors

    size_t panel_pitch, chunk_pitch, group_pitch, out_pitch, out_panel_pitch;
    size_t codes_at, factors_bytes, codes_bytes;
    bool stops_at_l2, shares_factors;
} int_cursor;

typedef struct {
    words of[MOST_WAYS][BQ_TILE_TOKENS][MOST_VECS * WORDS_PER_VEC];
} group_sums;

typedef struct {
    vec of[BQ_TILE_TOKENS][MOST_VECS];
} block_outputs;

// Keeps the compiler from working out every address that follows from a pointer in advance, and spilling them all.
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

BQ_INLINE int_cursor cursor_for(const bq_int_tile *tile, int first_token, int_shape shape) {
    bq_format format = tile->format;
    format.minima = shape.minima;
    format.two_level &= bq_may_be_two_level(shape.packing, shape.minima) && shape.vecs <= PANEL_VECS;
    const size_t tokens = tile->tokens, group = format.group;
    return (int_cursor){.block = tile->weights,
                        .codes = tile->weights + bq_codes_at(format),
                        .inputs = tile->activations + first_token * BQ_CHUNK_COLUMNS,
                        .headers = (const bq_group_header *)(tile->activations + group * tokens) + first_token,
                        .panel_pitch = tile->panel_pitch,
                        .chunk_pitch = tokens * BQ_CHUNK_COLUMNS,
                        .group_pitch = bq_tile_group_bytes(format.group, tile->tokens),
                        .out_pitch = tile->out_pitch,
                        .out_panel_pitch = tile->out_panel_pitch,
                        .stops_at_l2 = tile->prefetch.stops_at_l2,
                        .shares_factors =
                            (shape.packing == BQ_2_BITS || shape.packing > BQ_BYTES) && bq_shares_factors(format),
                        .codes_at = bq_codes_at(format),
                        .factors_bytes = bq_factors_bytes(format),
                        .codes_bytes = group / bq_run_columns(shape.packing) * bq_run_bytes(shape.packing)};
}

BQ_INLINE void next_group(int_cursor *at) {
    at->codes += at->codes_bytes, at->inputs += at->group_pitch;
    at->headers = (const bq_group_header *)((const uint8_t *)at->headers + at->group_pitch);
    if ((at->factor += BQ_PANEL_ROWS) >= at->factors_bytes)
        at->block = at->codes, at->codes += at->codes_at, at->factor = 0;
}

// The offset of a block's row in a part of the panels that takes `size` bytes a row.
BQ_INLINE size_t row_offset(const int_cursor *at, int row, int size) {
    return row / BQ_PANEL_ROWS * at->panel_pitch + row % BQ_PANEL_ROWS * size;
}

BQ_INLINE float *output_at(const int_cursor *at, float *token_out, int v) {
    return token_out + v / PANEL_VECS * at->out_panel_pitch + v % PANEL_VECS * BQ_LANES;
}

// With few tokens, odd quads get sums of their own, or each dot instruction would wait for the last. That also lets odd
// 2-bit codes stay where they are in their nibbles, four times too large, which saves two shifts in three.
BQ_INLINE int ways_of(int_shape shape) {
    const bool fits = SUMS_ARE_32_BITS && MOST_WAYS * shape.tokens <= block_tokens(shape.packing);
    return fits && (shape.tokens <= 2 || (shape.packing == BQ_2_BITS && shape.tokens <= 5)) ? MOST_WAYS : 1;
}

BQ_INLINE int odd_quad_shift(int_shape shape) { return shape.packing == BQ_2_BITS && ways_of(shape) > 1 ? 2 : 0; }

BQ_INLINE int32_t start_of(const int_cursor *at, int token, int_shape shape) {
    return shape.minima ? BQ_ROUNDER_BITS : at->headers[token].start;
}

BQ_INLINE void add_run(group_sums *sums, const int_cursor *at, const uint8_t *run, int row, const uint8_t *inputs,
                       int_shape shape) {
    BQ_UNROLL for (int quad = 0; quad < bq_run_columns(shape.packing) / 4; quad++) {
        const int way = quad % ways_of(shape);
        words codes[MOST_VECS * WORDS_PER_VEC];
        BQ_UNROLL for (int w = 0; w < shape.vecs * WORDS_PER_VEC; w++) {
            const int later_rows = w * BQ_LANES / WORDS_PER_VEC;
            const uint8_t *lanes = run + row_offset(at, later_rows, 4);
            codes[w] = odd_quad_shift(shape) ? field(lanes, quad, 2, 2 * way)
                                             : quad_codes(lanes, row + later_rows, shape.packing, quad);
        }
        BQ_UNROLL for (int t = 0; t < shape.tokens; t++) {
            const uint8_t *chunk = inputs + quad / 4 * at->chunk_pitch + t * BQ_CHUNK_COLUMNS;
            BQ_UNROLL for (int w = 0; w < shape.vecs * WORDS_PER_VEC; w++) {
                sums->of[way][t][w] =
                    dot_add(sums->of[way][t][w], codes[w], chunk, quad % 4, bq_unpacked(shape.packing));
            }
        }
    }
}

BQ_INLINE void prefetch_lines(const int_cursor *at, const uint8_t *first, size_t bytes, size_t pitch) {
    if (at->stops_at_l2)
        BQ_UNROLL for (size_t line = 0; line < bytes; line += pitch) __builtin_prefetch(first + line, 0, 2);
    else
        BQ_UNROLL for (size_t line = 0; line < bytes; line += pitch) __builtin_prefetch(first + line);
}

// Streaming, it prefetches each line's successor `step` bytes on. Otherwise it prefetches `*ahead` once a run, and
// moves that on by `step`.
BQ_INLINE void sum_group(group_sums *sums, const int_cursor *at, const uint8_t *run, int row, const uint8_t **ahead,
                         size_t step, int_shape shape) {
    BQ_UNROLL for (int t = 0; t < shape.tokens; t++) {
        BQ_UNROLL for (int w = 0; w < shape.vecs * WORDS_PER_VEC; w++) {
            sums->of[0][t][w] = dot_begin(start_of(at, t, shape), bq_unpacked(shape.packing));
            sums->of[1][t][w] = (words){0};
        }
    }
    const int run_bytes = bq_run_bytes(shape.packing), streamed_bytes = shape.streams ? run_bytes : 0;
    const uint8_t *inputs = at->inputs, *end = run + at->codes_bytes;
    do {
        if (!shape.streams) __builtin_prefetch(*ahead, 0, 2), *ahead += step;
        prefetch_lines(at, run + step, streamed_bytes, BQ_QUAD_BYTES / shape.vecs);
        add_run(sums, at, run, row, inputs, shape);
        inputs += bq_run_columns(shape.packing) / BQ_CHUNK_COLUMNS * at->chunk_pitch;
        OPAQUE(inputs);
    } while ((run += run_bytes) < end);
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
BQ_INLINE vec group_floats(const int_cursor *at, const uint8_t *block, int row, int v, int part, int_shape shape) {
    vec of_block = vec_load_f16(block + part * BQ_PANEL_SCALE_BYTES + 2 * row + row_offset(at, v * BQ_LANES, 2));
    if (!at->factors_bytes) return of_block;
    const uint8_t *factors =
        block + (BQ_PANEL_SCALE_BYTES << shape.minima) + at->factor + row + row_offset(at, v * BQ_LANES, 1);
    if (!at->shares_factors) return vec_mul(of_block, vec_load_i8(factors + part * at->factors_bytes));
    // The byte is 16 * (minimum's - 8) + scale's. Every step is exact, but for the rounding that splits it.
    const vec both = vec_load_i8(factors), rounder = vec_set(BQ_ROUNDER);
    const vec high = vec_sub(vec_fma(vec_sub(both, vec_set(7.5f)), vec_set(1.0f / 16), rounder), rounder);
    return vec_mul(of_block, part ? vec_add(high, vec_set(8)) : vec_fma(high, vec_set(-16), both));
}

// Adds one group of the panel `panel_offset` bytes on, from `row`, to `kept` or else to `out`.
BQ_INLINE void add_group(block_outputs *kept, float *out, const int_cursor *at, size_t panel_offset, int row,
                         const uint8_t **ahead, size_t step, int_shape shape) {
    group_sums sums;
    sum_group(&sums, at, at->codes + panel_offset + 4 * row, row, ahead, step, shape);

    // A sum's bits are the float BQ_ROUNDER + n. A scale times BQ_ROUNDER is exact, so one FMA gives n * scale.
    const uint8_t *block = at->block + panel_offset;
    BQ_UNROLL for (int first = 0; first < shape.vecs; first += BLOCK_VECS) {
        vec scale[BLOCK_VECS], excess[BLOCK_VECS], minimum[BLOCK_VECS];
        BQ_UNROLL for (int i = 0; i < BLOCK_VECS; i++) {
            scale[i] = minimum[i] = group_floats(at, block, row, first + i, 0, shape);
            excess[i] = vec_mul(scale[i], vec_set(-BQ_ROUNDER));
            if (shape.minima) minimum[i] = group_floats(at, block, row, first + i, 1, shape);
        }
        float *token_out = output_at(at, out, first);
        BQ_UNROLL for (int t = 0; t < shape.tokens; t++) {
            const vec input_scale = vec_set(at->headers[t].scale), input_sum = vec_set(at->headers[t].sum);
            const int32_t start = start_of(at, t, shape);
            if (!shape.keeps_outputs) OPAQUE(token_out);
            BQ_UNROLL for (int i = 0, v = first; i < BLOCK_VECS; i++, v++) {
                vec product = vec_fma(finished_sum(&sums, t, v, start, shape), scale[i], excess[i]);
                if (shape.minima) product = vec_fma(minimum[i], input_sum, product);
                float *stored = token_out + i * BQ_LANES;
                if (shape.keeps_outputs)
                    kept->of[t][v] = vec_fma(product, input_scale, kept->of[t][v]);
                else
                    vec_store(stored, vec_fma(product, input_scale, vec_load(stored)));
            }
            token_out += at->out_pitch;
        }
    }
}

// Weights in memory. The panels advance together, a group at a time.
BQ_INLINE void streamed_block(const bq_int_tile *tile, int first_token, int_shape shape) {
    int_cursor at = cursor_for(tile, first_token, shape);
    const size_t panels = bq_max(tile->panels, 1), distance = tile->prefetch.bytes / panels;
    float *const first_out = tile->out + first_token * at.out_pitch;
    for (int groups = tile->groups; groups; groups--, next_group(&at)) {
        float *out = first_out;
        for (size_t left = panels, offset = 0; left; left--, offset += at.panel_pitch, out += at.out_panel_pitch) {
            prefetch_lines(&at, at.block + offset + distance, 64, 64);
            for (size_t line = 64; bq_may_be_two_level(shape.packing, shape.minima) && line < at.codes_at && !at.factor;
                 line += 64)
                prefetch_lines(&at, at.block + offset + distance + line, 64, 64);
            BQ_UNROLL for (int row = 0; row < BQ_PANEL_ROWS; row += shape.vecs * BQ_LANES) {
                add_group(NULL, out + row, &at, offset, row, NULL, distance, shape);
            }
        }
    }
}

BQ_INLINE void store_outputs(const int_cursor *at, float *token_out, const block_outputs *kept, int_shape shape) {
    EACH_OF (t, shape.tokens) {
        OPAQUE(token_out);
        EACH_OF (v, shape.vecs) vec_store(output_at(at, token_out, v), kept->of[t][v]);
        token_out += at->out_pitch;
    }
}

// Weights in cache: one block of rows, through all its groups.
BQ_INLINE void cached_block(const bq_int_tile *tile, int first_token, int panel, int row, const uint8_t **shared_ahead,
                            size_t step, int_shape shape) {
    int_cursor at = cursor_for(tile, first_token, shape);
    at.block += panel * at.panel_pitch, at.codes += panel * at.panel_pitch;
    float *const out = tile->out + panel * at.out_panel_pitch + first_token * at.out_pitch + row;
    const uint8_t *ahead = *shared_ahead;
    block_outputs kept;
    float *token_out = out;
    EACH_OF (t, shape.tokens) {
        OPAQUE(token_out);
        EACH_OF (v, shape.vecs) {
            if (shape.keeps_outputs)
                kept.of[t][v] = tile->fresh ? vec_set(0) : vec_load(output_at(&at, token_out, v));
            else if (tile->fresh)
                vec_store(output_at(&at, token_out, v), vec_set(0));
        }
        token_out += at.out_pitch;
    }
    for (int groups = tile->groups; groups; groups--, next_group(&at))
        add_group(&kept, out, &at, 0, row, &ahead, step, shape);
    if (shape.keeps_outputs) store_outputs(&at, out, &kept, shape);
    *shared_ahead = ahead;
}
