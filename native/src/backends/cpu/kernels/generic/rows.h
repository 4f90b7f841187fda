// Operations on one token's row.
#pragma once

#include "backends/cpu/kernels/generic/math.h"
#include "core/numbers.h"

#define EACH_VECTOR(i, n) for (int i = 0; i < (n); i += BQ_LANES)

static float dot(const float *a, const float *b, int n) {
    vec sum = vec_set(0);
    EACH_VECTOR (i, n) sum = vec_fma(vec_load(a + i), vec_load(b + i), sum);
    return vec_sum(sum);
}

static void multiply(float *out, const float *a, const float *b, int n) {
    EACH_VECTOR (i, n) vec_store(out + i, vec_mul(vec_load(a + i), vec_load(b + i)));
}

static void scale(float *out, const float *x, float factor, int n) {
    EACH_VECTOR (i, n) vec_store(out + i, vec_mul(vec_load(x + i), vec_set(factor)));
}

static void blend(float *out, float out_factor, const float *x, float x_factor, int n) {
    EACH_VECTOR (i, n) {
        vec kept = vec_mul(vec_load(out + i), vec_set(out_factor));
        vec_store(out + i, vec_fma(vec_load(x + i), vec_set(x_factor), kept));
    }
}

// The outputs are far apart, and often in another core's cache, so they are asked for well before they are written.
static void write_sums(const bq_panel_sums *block) {
    enum { LINES_AHEAD = 32, PANEL_VECTORS = BQ_PANEL_ROWS / BQ_LANES };
    const bq_panel_sums b = *block;
    const int tokens_ahead = bq_ceil_div(LINES_AHEAD, b.panels * PANEL_VECTORS);
    for (int t = 0; t < b.tokens; t++)
        for (int p = 0; p < b.panels; p++) {
            float *out = b.out + t * b.out_pitch + b.columns[p];
            const float *sums = b.sums + p * b.panel_pitch + t * BQ_PANEL_ROWS;
            EACH_VECTOR (i, BQ_PANEL_ROWS) {
                if (t + tokens_ahead < b.tokens) __builtin_prefetch(out + tokens_ahead * b.out_pitch + i, 1);
                vec value = vec_load(sums + i);
                if (b.bias) value = vec_add(value, vec_load(b.bias + b.columns[p] + i));
                value = vec_mul(value, vec_set(b.scale));
                vec_store(out + i, b.adds ? vec_add(vec_load(out + i), value) : value);
            }
        }
}

static void rms_norm(float *out, const float *x, const float *weights, float epsilon, int n) {
    vec factor = vec_set(1 / sqrtf(dot(x, x, n) / (float)n + epsilon));
    EACH_VECTOR (i, n) vec_store(out + i, vec_mul(vec_mul(vec_load(x + i), factor), vec_load(weights + i)));
}

static void sigmoid_gate(float *out, const float *x, const float *gate, int n) {
    EACH_VECTOR (i, n) vec_store(out + i, vec_times_sigmoid(vec_load(x + i), vec_load(gate + i)));
}

// The four levels of the transform that lie inside a vector.
BQ_INLINE vec hadamard_of_lanes(vec a) {
    // A lane takes the sum of its pair if it is the lower one, else the difference.
    static const float signs[4][BQ_LANES] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                             {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                             {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                             {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
    EACH_OF (level, 4) a = vec_fma(a, vec_load(signs[level]), vec_swap(a, 1 << level));
    return a;
}

// Takes a block through `levels` levels from `distance` on, in registers. The first pass, at one vector's distance,
// also scales and does the lanes' levels.
BQ_INLINE void hadamard_pass(float *x, int block, int distance, vec factor, bool first, int levels) {
    for (float *run = x; run < x + block; run += distance << levels)
        EACH_VECTOR (i, distance) {
            vec held[4];
            EACH_OF (v, 1 << levels) held[v] = vec_load(run + v * distance + i);
            EACH_OF (v, first << levels) held[v] = hadamard_of_lanes(vec_mul(held[v], factor));
            EACH_OF (level, levels)
                EACH_OF (low, 1 << levels) {
                    const int high = low | 1 << level;
                    if (high == low) continue;
                    const vec sum = vec_add(held[low], held[high]);
                    held[high] = vec_sub(held[low], held[high]), held[low] = sum;
                }
            EACH_OF (v, 1 << levels) vec_store(run + v * distance + i, held[v]);
        }
}

static void hadamard(float *x, int block, int n) {
    const vec factor = vec_set(1 / sqrtf((float)block));
    for (float *end = x + n; x < end; x += block) {
        const int first_levels = block == BQ_LANES ? 0 : 2 - __builtin_ctz(block) % 2; // which leaves an even number
        switch (first_levels) {
            BQ_CASE(0, hadamard_pass, x, block, BQ_LANES, factor, true)
            BQ_CASE(1, hadamard_pass, x, block, BQ_LANES, factor, true)
            BQ_CASE(2, hadamard_pass, x, block, BQ_LANES, factor, true)
        }
        for (int distance = BQ_LANES << first_levels; distance < block; distance *= 4)
            hadamard_pass(x, block, distance, factor, false, 2);
    }
}

BQ_INLINE float largest_magnitude(const float *x, int group) {
    vec magnitude = vec_set(0x1p-80f); // a floor, so that a group of zeros needs no special case
    EACH_VECTOR (i, group) magnitude = vec_max(magnitude, vec_abs(vec_load(x + i)));
    return vec_largest(magnitude);
}

BQ_INLINE void round_group(uint8_t *tile, int token, int tokens, const float *x, int group, int offset, float largest) {
    vec factor = vec_set(127 / largest), sum = vec_set(0);
    EACH_VECTOR (i, group) {
        vec rounded = vec_fma(vec_load(x + i), factor, vec_set(BQ_ROUNDER));
        vec_store_low_bytes(tile + i * tokens + token * BQ_CHUNK_COLUMNS, rounded);
        sum = vec_add(sum, vec_sub(rounded, vec_set(BQ_ROUNDER)));
    }
    bq_group_header *header = (bq_group_header *)(tile + group * tokens) + token;
    header->scale = largest * (1.0f / 127);
    header->sum = vec_sum(sum);
    if (offset) header->start = (int32_t)bq_float_bits(BQ_ROUNDER - (float)offset * header->sum);
}

BQ_INLINE void quantize_group(uint8_t *tile, int token, int tokens, const float *x, int group, int offset) {
    round_group(tile, token, tokens, x, group, offset, largest_magnitude(x, group));
}

// A run of groups finds its magnitudes first, so that their long chains of steps overlap. Meanwhile it asks for the
// lines that it will write, which other cores have last read.
BQ_INLINE void quantize_as(uint8_t *tile, int token, int tokens, const float *x, int n, int offset, int group) {
    enum { RUN_GROUPS = 16 };
    const size_t pitch = bq_tile_group_bytes(group, tokens);
    for (int left = n / group, count; (count = bq_min(left, RUN_GROUPS)); left -= count) {
        float largest[RUN_GROUPS];
        for (int g = 0; g < count; g++) {
            EACH_VECTOR (i, group) __builtin_prefetch(tile + g * pitch + i * tokens + token * BQ_CHUNK_COLUMNS, 1);
            __builtin_prefetch(tile + g * pitch + group * tokens + token * sizeof(bq_group_header), 1);
            largest[g] = largest_magnitude(x + g * group, group);
        }
        for (int g = 0; g < count; g++, x += group, tile += pitch)
            round_group(tile, token, tokens, x, group, offset, largest[g]);
    }
}

static void quantize(uint8_t *tile, int token, int tokens, const float *x, int n, int group, int offset) {
    switch (group) {
        BQ_CASE(BQ_Q8_GROUP, quantize_as, tile, token, tokens, x, n, offset)
    default: quantize_as(tile, token, tokens, x, n, offset, group);
    }
}
