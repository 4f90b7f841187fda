// Checks a call's spans, and describes them as a batch.
#pragma once

#include "model/engine.h"

size_t bq_batch_bytes(const bq_engine *engine);

// Checks all but the states' positions.
bool bq_check_spans(const bq_engine *engine, const bq_span *spans, int count, bq_layers layers, bool gives_logits);

// Describes sound spans. It changes no state, and routes no hidden row.
bq_batch bq_describe_spans(bq_engine *engine, const bq_span *spans, int count, bq_layers layers);

// A batch for the next rows of the engine's unfinished one.
bq_batch bq_describe_next(bq_engine *engine, int count);

// Two spans without rows, for `to` and `from`, and the angles of the distance between them.
bq_batch bq_describe_move(bq_engine *engine, const bq_cells *to, const bq_cells *from, int count);
