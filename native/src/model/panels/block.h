// One row of a block of weights, with nothing packed. Loading writes panels through it, and the scalar kernels and the
// embedding read them through it, so it defines what layout.h describes.
#pragma once

#include "model/panels/layout.h"

enum { BQ_MOST_BLOCK_GROUPS = BQ_LARGEST_BLOCK / BQ_CHUNK_COLUMNS };

typedef struct {
    uint16_t scale, minimum; // f16
    int8_t scale_factors[BQ_MOST_BLOCK_GROUPS], minimum_factors[BQ_MOST_BLOCK_GROUPS];
    uint8_t codes[BQ_LARGEST_BLOCK]; // with levels, those of bq_levels() when read, and their indices when written
} bq_block_row;

// Writes the block that begins at column `first` of `source`.
void bq_block_write(uint8_t *block, bq_format format, int row, const bq_block_row *source, int first);
void bq_block_read(bq_block_row *out, const uint8_t *block, bq_format format, int row);

float bq_group_scale(const bq_block_row *row, bq_format format, int group);
float bq_group_minimum(const bq_block_row *row, bq_format format, int group);
