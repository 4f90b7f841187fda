// The two stages of every product. First each token's row is rotated and quantised into the form that a matrix wants.
// Then threads share out the weight panels of any number of matrices, and never a sum.
#pragma once

#include "backends/cpu/rows.h"

static inline bool bq_same_form(const bq_matrix *a, const bq_matrix *b) {
    return a->signs == b->signs && a->format.group == b->format.group && a->format.offset == b->format.offset;
}

// One token's row, or a part of it that holds whole groups and Hadamard blocks.
typedef struct {
    int token, tokens;
    bq_columns columns;
    const float *values; // of the whole row
} bq_form_part;

// A form takes no more room than the floats would. `spare` holds one row.
void bq_write_form(const bq_engine *engine, const bq_matrix *matrix, uint8_t *form, bq_form_part part, float *spare);

// One matrix times the tokens of one form.
typedef struct {
    bq_matrix matrix;
    const uint8_t *form;
    int tokens;
    bq_output output;
    int out_column;
    int item_panels, first_item, items; // set by bq_multiply_pieces()
} bq_piece;

void bq_multiply_pieces(bq_engine *engine, bq_piece *pieces, int count);

int bq_pieces_workspace_bytes(int rows);
