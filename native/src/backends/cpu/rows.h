// Operations along one token's row.
#pragma once

#include "backends/cpu/cpu.h"

// A row of a product's input, with its norm or activation applied: in `spare`, if there is one to apply.
const float *bq_input_row(const bq_engine *engine, const bq_input *input, int row, int columns, float *spare);

void bq_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding);
void bq_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm);
void bq_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows);
