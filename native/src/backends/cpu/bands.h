// Ternary matrices times a large batch, by table look-up.
#pragma once

#include "backends/cpu/cpu.h"

// Matrices with one form of the input, whose panels are numbered through all of them. A band is a run of these panels,
// which shares its tables. An item is a band and up to BQ_LOOK_UP_TOKENS tokens.
typedef struct {
    bq_engine *engine;
    const bq_matrix *matrices[BQ_MAX_SHARED_INPUTS];
    int out_columns[BQ_MAX_SHARED_INPUTS];
    int panels, bands, tokens;
    const uint8_t *form;
    bq_output output;
} bq_bands;

// The number of bands with which the threads end soonest, or 0 if dot products end sooner still.
int bq_best_bands(int panels, int tokens, int threads, int register_tokens);

void bq_multiply_bands(bq_bands *job);
