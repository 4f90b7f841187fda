// The product of a large batch by Arm's smmla, which multiplies two tokens by two rows over eight columns: twice the
// work of sdot. 16 rows are put in that order once, less their offset, and all tokens pass over them.
#pragma once

#include "backends/cpu/kernels/generic/int_tile.h"
#include "backends/cpu/kernels/generic/rows.h"

enum { DEPTH = 8, ROW_PAIRS = BQ_LANES / 2, TOKEN_PAIRS = BQ_LONG_TOKENS / 2 };

typedef struct {
    vec scales[BQ_LARGEST_BLOCK / BQ_CHUNK_COLUMNS], minima[BQ_LARGEST_BLOCK / BQ_CHUNK_COLUMNS];
    int8x16_t weights[BQ_LARGEST_BLOCK / DEPTH][ROW_PAIRS];
} ready_rows;

// Gives {first token by first row, by second row, second token by first row, by second row}. It is assembly so that the
// rest of this file runs on CPUs without the instruction.
BQ_INLINE int32x4_t add_matrix_product(int32x4_t sums, int8x16_t tokens, int8x16_t rows) {
    __asm__(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(tokens), "w"(rows));
    return sums;
}

// A group is [columns / DEPTH][BQ_LONG_TOKENS][DEPTH] int8, and then the headers, which hold sums.
static void quantize_long(uint8_t *out, int place, const float *x, int n, bq_format format) {
    for (const float *end = x + n; x < end; x += format.group, out += bq_long_group_bytes(format)) {
        _Alignas(bq_group_header) uint8_t alone[BQ_LARGEST_GROUP + sizeof(bq_group_header)];
        quantize_group(alone, 0, 1, x, format.group, 0);
        _Static_assert(sizeof(bq_group_header) == DEPTH, "the header moves like eight more columns");
        for (int i = 0; i <= format.group; i += DEPTH)
            memcpy(out + i * BQ_LONG_TOKENS + place * DEPTH, alone + i, DEPTH);
    }
}

// `panel` holds whole bytes.
static void make_ready(ready_rows *ready, const bq_int_tile *panel, int row) {
    const int_shape stored = {.packing = BQ_MEDIUM_BYTES, .minima = panel->format.minima, .vecs = 1};
    const uint8x16_t offset = vdupq_n_u8((uint8_t)panel->format.offset);
    int_cursor at = cursor_for(panel, 0, stored);
    int8x16_t *out = ready->weights[0];
    for (int g = 0; g < panel->groups; g++, next_group(&at)) {
        ready->scales[g] = group_floats(&at, at.block, row, 0, 0, stored);
        if (stored.minima) ready->minima[g] = group_floats(&at, at.block, row, 0, 1, stored);
        for (const uint8_t *lines = at.codes; lines < at.codes + at.codes_bytes; lines += 2 * BQ_QUAD_BYTES)
            for (const uint8_t *lanes = lines + 4 * row; lanes < lines + 4 * (row + BQ_LANES); lanes += sizeof(words)) {
                const uint32x4_t even = (uint32x4_t)words_load(lanes),
                                 odd = (uint32x4_t)words_load(lanes + BQ_QUAD_BYTES);
                *out++ = (int8x16_t)vsubq_u8((uint8x16_t)vzip1q_u32(even, odd), offset);
                *out++ = (int8x16_t)vsubq_u8((uint8x16_t)vzip2q_u32(even, odd), offset);
            }
    }
}

BQ_INLINE void add_long_group(const bq_long_tile *tile, float *out, int tokens, const ready_rows *ready, int g,
                              const uint8_t *inputs) {
    const int steps = tile->format.group / DEPTH;
    int32x4_t sums[TOKEN_PAIRS][ROW_PAIRS] = {0};
    for (int step = g * steps; step < (g + 1) * steps; step++, inputs += BQ_LONG_TOKENS * DEPTH) {
        BQ_UNROLL for (int t = 0; t < TOKEN_PAIRS; t++) {
            const int8x16_t pair = vld1q_s8((const int8_t *)inputs + 2 * DEPTH * t);
            BQ_UNROLL for (int r = 0; r < ROW_PAIRS; r++) {
                sums[t][r] = add_matrix_product(sums[t][r], pair, ready->weights[step][r]);
            }
        }
    }
    const bq_group_header *headers = (const bq_group_header *)inputs;
    BQ_UNROLL for (int t = 0; t < BQ_LONG_TOKENS; t++) {
        if (t == tokens) break;
        vec n;
        BQ_UNROLL for (int i = 0; i < 4; i++) {
            const int64x2_t low = (int64x2_t)sums[t / 2][2 * i], high = (int64x2_t)sums[t / 2][2 * i + 1];
            n.part[i] = vcvtq_f32_s32((int32x4_t)(t % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high)));
        }
        vec product = vec_mul(n, ready->scales[g]);
        if (tile->format.minima) product = vec_fma(ready->minima[g], vec_set(headers[t].sum), product);
        float *stored = out + t * tile->out_pitch;
        vec_store(stored,
                  vec_fma(product, vec_set(headers[t].scale), tile->fresh && !g ? vec_set(0) : vec_load(stored)));
    }
}

static void long_tile(const bq_long_tile *tile) {
    _Alignas(BQ_CACHE_LINE) uint8_t unpacked[BQ_UNPACKED_PANEL_BYTES];
    bq_int_tile panel = {
        .weights = tile->weights, .activations = tile->weights, .format = tile->format, .groups = tile->groups};
    if (tile->format.packing != BQ_BYTES) {
        unpack(unpacked, tile->weights, tile->format,
               tile->groups * tile->format.group / bq_block_columns(tile->format));
        panel.weights = unpacked;
    }
    for (size_t line = 0; line < tile->ahead_bytes; line += BQ_CACHE_LINE) __builtin_prefetch(tile->ahead + line, 0, 2);
    const size_t input_bytes = bq_long_group_bytes(tile->format);
    for (int row = 0; row < BQ_PANEL_ROWS; row += BQ_LANES) {
        ready_rows ready;
        make_ready(&ready, &panel, row);
        for (int first = 0; first < tile->tokens; first += BQ_LONG_TOKENS) {
            const uint8_t *inputs = tile->activations + first / BQ_LONG_TOKENS * tile->row_groups * input_bytes;
            for (int g = 0; g < tile->groups; g++, inputs += input_bytes)
                add_long_group(tile, tile->out + first * tile->out_pitch + row, tile->tokens - first, &ready, g,
                               inputs);
        }
    }
}
