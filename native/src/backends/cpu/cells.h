// Writes heads into the KV pool of model/kv.h, and moves them there.
#pragma once

#include "backends/cpu/cpu.h"

// Pairs come out as (i, i + dimensions / 2) however they went in. Queries and keys move alike, so their products stand.
void bq_rope_turn(float *head, const float *angles, int dimensions, bool adjacent);

// Takes a head into the basis that the pool uses, or back again.
void bq_change_basis(const bq_engine *engine, float *head, int size);

// Overwrites `key` and `value`.
void bq_store_cell(const bq_engine *engine, const bq_layer *layer, uint8_t *tile, int position, float *key,
                   float *value);

void bq_move_cells(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, int count);
