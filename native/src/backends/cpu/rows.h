// Operations along one token's row.
#pragma once

#include "backends/cpu/cpu.h"

// A row of a product's input, with its norm or activation applied: in `spare`, if there is one to apply.
const float *bq_input_row(const bq_engine *engine, const bq_input *input, int row, int columns, float *spare);

void bq_adjust(bq_engine *engine, bq_input input, int columns, bq_output output);
void bq_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding);
void bq_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm);
void bq_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows);

// Stores or adds one token's results for one panel.
static inline void bq_write_sums(bq_output output, int token, int column, const float *restrict sums) {
    float *restrict out = bq_row(output.rows, token) + column;
    const float *restrict bias = output.bias ? output.bias + column : NULL;
    if (bias && output.adds)
        for (int i = 0; i < BQ_PANEL_ROWS; i++) out[i] += (sums[i] + bias[i]) * output.scale;
    else if (bias)
        for (int i = 0; i < BQ_PANEL_ROWS; i++) out[i] = (sums[i] + bias[i]) * output.scale;
    else if (output.adds)
        for (int i = 0; i < BQ_PANEL_ROWS; i++) out[i] += sums[i] * output.scale;
    else if (output.scale != 1)
        for (int i = 0; i < BQ_PANEL_ROWS; i++) out[i] = sums[i] * output.scale;
    else
        memcpy(out, sums, BQ_PANEL_ROWS * sizeof *out);
}
