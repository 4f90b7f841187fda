// Makes an engine for a back end.
#pragma once

#include "model/engine.h"

// Checks and sizes an engine, but takes none of its memory until it is opened. Either way bq_engine_free() ends it.
bq_engine *bq_engine_plan(const bq_architecture *architecture, const bq_capacity *capacity, const bq_backend *backend);
bool bq_engine_open(bq_engine *engine);
