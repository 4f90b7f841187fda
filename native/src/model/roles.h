// The tensors that an engine takes: each one's name, its shape, and where it goes.
#pragma once

#include "model/engine.h"

typedef enum { BQ_AS_STORED, BQ_TRANSPOSED, BQ_NEGATED_EXP, BQ_ROPE_DIVISORS, BQ_OVER_ROOT_OF_WIDTH } bq_conversion;

// A tensor goes into a matrix, or into an array of floats, which may be a norm's weights.
typedef struct {
    char name[40];
    int rows, columns;
    bq_matrix *matrix;
    const float **floats;
    bq_conversion convert;
    bq_norm *norm;
    bq_norm_spec norm_spec;
    bool optional;
} bq_role;

typedef struct {
    int count;
    bq_role all[16 + 4 * BQ_MAX_PROJECTIONS];
} bq_roles;

// The tensors of a layer, or for -1 those outside the layers.
void bq_list_roles(bq_engine *engine, int layer, bq_roles *roles);
