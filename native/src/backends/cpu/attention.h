// The attention mixer.
#pragma once

#include "backends/cpu/cpu.h"

// Divides the batch's work among threads, once for all the layers of a kind.
void bq_plan_attention(bq_attention_plan *plan, const bq_attention_spec *spec, const bq_batch *batch);

void bq_attend(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
void bq_store_keys(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);

size_t bq_attention_plan_bytes(const bq_attention_spec *spec, int rows);
int bq_attention_workspace_bytes(void);
