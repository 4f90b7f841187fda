// The gated DeltaNet mixer.
#pragma once

#include "model/model.h"

// `projected` holds each row's q, k and v, its gates, alphas and betas, and is overwritten. Each span's state moves on.
// A span with no tokens only replays its accepted drafts.
void bq_delta_net(bq_engine *engine, const bq_layer *layer, const bq_batch *batch, bq_rows projected, bq_rows out);

// One layer's part of a recurrent state: every value head's matrix, then the convolution's last inputs.
size_t bq_delta_state_bytes(const bq_architecture *architecture);
size_t bq_delta_log_bytes(const bq_architecture *architecture, int drafts);
size_t bq_delta_workspace_bytes(int rows);
