// The gated DeltaNet mixer. A row of `projected` holds its q, k and v, its gates, alphas and betas.
#pragma once

#include "backends/cpu/cpu.h"

void bq_delta_net(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);

int bq_delta_workspace_bytes(int rows);
