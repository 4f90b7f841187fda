// Attention in which every row of a span sees all the others. It is in floats, and keeps nothing.
#pragma once

#include "backends/cpu/cpu.h"

void bq_attend_both_ways(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);

int bq_both_ways_workspace_bytes(void);
