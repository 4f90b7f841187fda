// The forward pass. bq_engine_step() is its entry point.
#pragma once

#include "engine/model.h"

// The most that a step takes from the scratch, and from one thread's workspace.
size_t bq_step_scratch_bytes(const bq_architecture *architecture, const bq_capacity *capacity);
size_t bq_step_workspace_bytes(const bq_architecture *architecture, const bq_capacity *capacity);
