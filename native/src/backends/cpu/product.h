// Matrix products over a batch of rows.
#pragma once

#include "backends/cpu/cpu.h"

void bq_product(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output);

int bq_product_workspace_bytes(int rows, int columns);
