// The float product behind attention and unquantised weights.
//
// Registers hold up to 6 rows by `vectors` vectors of the output. Each step widens `vectors` vectors of `right` once
// and broadcasts one value of `left` per row. Widening can take the multipliers' ports, so under many rows the first
// block keeps what it has widened, in a strip that stays in L1 for the others.
#pragma once

#include "backends/cpu/kernels/generic/math.h"

enum { FLOAT_TILE_ROWS = 6, FLOAT_TILE_VECTORS = 4, STRIP_DEPTH = 64 };

typedef enum { NO_STRIP, FILLS_STRIP, READS_STRIP } strip_use;

// What a kernel is compiled for. Every field is a constant.
typedef struct {
    bq_element type;
    int vectors;
    strip_use strip;
} float_shape;

BQ_INLINE void float_block(const bq_float_tile *tile, int row, int column, vec *strip, float_shape shape, int rows) {
    const size_t vector_bytes = BQ_LANES * bq_element_bytes(shape.type);
    const size_t right_step = tile->right_pitch * bq_element_bytes(shape.type), left_pitch = tile->left_pitch;
    const uint8_t *right = (const uint8_t *)tile->right + column * bq_element_bytes(shape.type);
    const float *left = tile->left + row * left_pitch;
    float *out = tile->out + row * tile->out_pitch + column;
    const bool prefetches = shape.strip != READS_STRIP && tile->ahead && row == 0;
    const ptrdiff_t ahead = prefetches ? tile->ahead - (const uint8_t *)tile->right : 0;

    vec sums[FLOAT_TILE_ROWS][FLOAT_TILE_VECTORS];
    EACH_OF (r, rows)
        EACH_OF (v, shape.vectors)
            sums[r][v] = tile->fresh ? vec_set(0) : vec_load(out + r * tile->out_pitch + v * BQ_LANES);
    for (const float *end = left + tile->depth; left < end; left++, right += right_step) {
        vec widened[FLOAT_TILE_VECTORS];
        EACH_OF (v, shape.vectors) {
            if (v * vector_bytes % 64 == 0 && ahead) __builtin_prefetch(right + ahead + v * vector_bytes, 0, 2);
            widened[v] = shape.strip == READS_STRIP ? *strip++ : vec_load_element(right + v * vector_bytes, shape.type);
            if (shape.strip == FILLS_STRIP) *strip++ = widened[v];
        }
        EACH_OF (r, rows) {
            vec factor = vec_set(left[r * left_pitch]);
            EACH_OF (v, shape.vectors) sums[r][v] = vec_fma(factor, widened[v], sums[r][v]);
        }
    }
    EACH_OF (r, rows)
        EACH_OF (v, shape.vectors) vec_store(out + r * tile->out_pitch + v * BQ_LANES, sums[r][v]);
}

BQ_INLINE void float_columns(const bq_float_tile *tile, int column, bq_element type, int vectors) {
    int row = 0;
    if (type != BQ_ELEMENT_F32 && tile->rows > 2 * FLOAT_TILE_ROWS && tile->depth <= STRIP_DEPTH) {
        vec strip[STRIP_DEPTH * FLOAT_TILE_VECTORS];
        float_block(tile, 0, column, strip, (float_shape){type, vectors, FILLS_STRIP}, FLOAT_TILE_ROWS);
        for (row = FLOAT_TILE_ROWS; row + FLOAT_TILE_ROWS <= tile->rows; row += FLOAT_TILE_ROWS)
            float_block(tile, row, column, strip, (float_shape){type, vectors, READS_STRIP}, FLOAT_TILE_ROWS);
    }
    const float_shape plain = {type, vectors, NO_STRIP};
    for (; row < tile->rows; row += FLOAT_TILE_ROWS) switch (bq_min(tile->rows - row, FLOAT_TILE_ROWS)) {
            BQ_CASES_TO_6(float_block, tile, row, column, NULL, plain)
        }
}

BQ_INLINE void float_tile_of(const bq_float_tile *tile, bq_element type) {
    const int fitting = VEC_ACCUMULATORS / bq_min(tile->rows, FLOAT_TILE_ROWS);
    int column = 0;
    if (VEC_ACCUMULATORS >= 4 * FLOAT_TILE_ROWS)
        for (; column + 4 * BQ_LANES <= tile->columns; column += 4 * BQ_LANES) float_columns(tile, column, type, 4);
    if (fitting >= 2)
        for (; column + 2 * BQ_LANES <= tile->columns; column += 2 * BQ_LANES) float_columns(tile, column, type, 2);
    for (; column < tile->columns; column += BQ_LANES) float_columns(tile, column, type, 1);
}

static void float_tile(const bq_float_tile *tile) {
    switch (tile->right_type) {
    case BQ_ELEMENT_F32: float_tile_of(tile, BQ_ELEMENT_F32); break;
    case BQ_ELEMENT_F16: float_tile_of(tile, BQ_ELEMENT_F16); break;
    case BQ_ELEMENT_BF16: float_tile_of(tile, BQ_ELEMENT_BF16); break;
    case BQ_ELEMENT_I8: float_tile_of(tile, BQ_ELEMENT_I8); break;
    }
}
