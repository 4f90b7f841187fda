// A weight matrix in the engine's own layout, and the conversion to it from the layouts of files.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/pool.h"
#include "bonsaiq.h"
#include "core/arena.h"

// Rows are padded with zeros to whole panels. An integer panel is as layout.h says; a float panel is
// [columns][BQ_PANEL_ROWS] in the file's own element type.
typedef struct {
    const uint8_t *panels;
    size_t panel_bytes;
    int rows, columns;
    bq_format format; // all 0 for floats
    bq_element element;
    const float *signs; // non-NULL if the input is to be multiplied by these and Hadamard-transformed
} bq_matrix;

static inline int bq_padded_rows(int rows) { return (rows + BQ_PANEL_ROWS - 1) / BQ_PANEL_ROWS * BQ_PANEL_ROWS; }

// The bytes that a file takes for the tensor; 0 if its type is unknown or its rows are not whole blocks.
uint64_t bq_stored_bytes(const bq_tensor *tensor);

// Value `index` of an F32, F16 or BF16 array, which need not be aligned.
float bq_stored_float(bq_type type, const uint8_t *data, size_t index);

// At most what bq_matrix_pack() takes from the arena.
uint64_t bq_matrix_bytes(const bq_tensor *tensor);

bool bq_matrix_pack(bq_matrix *matrix, const bq_tensor *tensor, const uint8_t *data, bq_arena *arena, bq_pool *pool);

// One row as floats, as stored: no rotation is undone.
void bq_matrix_row(const bq_matrix *matrix, int row, float *out);
