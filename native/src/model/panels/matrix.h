// A weight matrix in the engine's own layout.
#pragma once

#include "bonsaiq.h"
#include "model/panels/layout.h"

// Rows are padded with zeros to whole panels. An integer panel is as layout.h says; a float panel is
// [columns][BQ_PANEL_ROWS] in the file's own element type.
typedef struct {
    const uint8_t *panels;
    size_t panel_bytes;
    int rows, columns;
    bq_format format; // all 0 for floats
    bq_element element;
    const float *signs; // non-NULL if the input is to be multiplied by these and Hadamard-transformed
    bool ternary;       // known to have 2-bit codes of which none is 3
} bq_matrix;

static inline int bq_panel_count(int rows) { return (rows + BQ_PANEL_ROWS - 1) / BQ_PANEL_ROWS; }
static inline int bq_padded_rows(int rows) { return bq_panel_count(rows) * BQ_PANEL_ROWS; }

// The bytes that a file takes for the tensor; 0 if its type is unknown or its rows are not whole blocks.
uint64_t bq_stored_bytes(const bq_tensor *tensor);
size_t bq_type_bytes(bq_type type, size_t weights);

// Value `index` of an F32, F16 or BF16 array, which need not be aligned.
float bq_stored_float(bq_type type, const uint8_t *data, size_t index);

// The tensor's matrix without its panels: in the format that its type asks for, or in the given one.
bq_matrix bq_matrix_layout(const bq_tensor *tensor);
bq_matrix bq_integer_layout(const bq_tensor *tensor, bq_format format);
uint64_t bq_matrix_bytes(const bq_tensor *tensor);

// One row as floats, as stored: no rotation is undone.
void bq_matrix_row(const bq_matrix *matrix, int row, float *out);
