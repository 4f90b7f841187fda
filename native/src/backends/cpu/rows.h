// Operations along one token's row.
#pragma once

#include "backends/cpu/cpu.h"

typedef struct {
    int first, count;
} bq_columns;

// A row of a product's input, `width` long, with its norm or activation applied to the wanted columns: in `spare`, if
// there is one to apply.
const float *bq_input_row(const bq_engine *engine, const bq_input *input, int row, int width, bq_columns wanted,
                          float *spare);

void bq_adjust(bq_engine *engine, bq_input input, int columns, bq_output output);
void bq_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding);
void bq_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm);
void bq_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows);

// Sends the sums to the output's rows from `first_token` on.
static inline void bq_write_sums(const bq_engine *engine, bq_output output, int first_token, bq_panel_sums sums) {
    sums.out = bq_row(output.rows, first_token), sums.out_pitch = output.rows.pitch;
    sums.bias = output.bias, sums.scale = output.scale, sums.adds = output.adds;
    bq_kernels_of(engine)->write_sums(&sums);
}
