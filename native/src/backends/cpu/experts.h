// A mixture of experts.
#pragma once

#include "backends/cpu/cpu.h"

void bq_mix_experts(bq_engine *engine, const bq_layer *layer, bq_input input, bq_rows scores, bq_output output);

size_t bq_experts_scratch_bytes(const bq_engine *engine);
