// The parts of the forward pass that the trunk and the MTP head share.
#pragma once

#include "model/step.h"

void bq_embed(const bq_step *step, const bq_matrix *table, int row, float *out);

// A layer is these two in turn. The first leaves its result in `mixed`; the second adds to `residual`.
bool bq_mix(bq_step *step, const bq_layer *layer);
bool bq_finish_layer(bq_step *step, const bq_layer *layer);
