// The attention mixer.
#pragma once

#include "model/model.h"

typedef struct bq_attention_plan bq_attention_plan;

// What all attention layers of a step share: rotary angles and the division of work. It lives in the scratch.
bq_attention_plan *bq_attention_prepare(bq_engine *engine, const bq_batch *batch);

// `projected` holds each row's queries (with their gates), keys and values, and is overwritten.
void bq_attend(bq_engine *engine, const bq_layer *layer, const bq_attention_plan *plan, bq_rows projected, bq_rows out);

// Only fills the KV pool. The queries in `projected` are not read.
void bq_store_keys(bq_engine *engine, const bq_layer *layer, const bq_attention_plan *plan, bq_rows projected);

size_t bq_attention_scratch_bytes(const bq_architecture *architecture, int rows);
size_t bq_attention_workspace_bytes(void);
