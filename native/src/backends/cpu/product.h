// Matrix products over a batch of rows.
#pragma once

#include "model/model.h"

// A product's input: the rows themselves, their RMS norm, or their product with silu(gates).
typedef struct {
    bq_rows rows;
    int count;
    const float *norm;
    const float *gates; // with the pitch of `rows`
} bq_input;

// Multiplies `input` by each of `count` matrices. The results stand side by side in `out`, each padded to whole
// panels. With `add` they are added to what is there.
bool bq_product(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_rows out, bool add);

// What one product takes from the scratch, and from each thread's workspace.
size_t bq_product_scratch_bytes(int rows, int columns, int matrices);
size_t bq_product_workspace_bytes(int rows, int columns);
