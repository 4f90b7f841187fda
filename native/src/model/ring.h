// A window's ring of KV, as model/kv.h lays it out: taking it out of a state, putting it back, and moving it.
//
// A ring's length depends on the engine's largest step. The exported form does not: it is the pages from the one where
// the next token's window begins, with zeros in every cell that this token does not see.
#pragma once

#include "model/kv.h"

static inline int bq_exported_ring_pages(const bq_attention_spec *a) { return bq_pages_touched(a->window); }

// The state stands after `position` tokens. The other end is the host's memory.
bool bq_export_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int position, uint8_t *out);
void bq_import_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int position, const uint8_t *data);

// Makes the cells that ended at `from` end at `to`, with their keys turned. Those that a longer window lacks are zeros.
bool bq_move_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int from, int to);
