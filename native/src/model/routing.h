// Which experts a row takes, and with what weights.
#pragma once

#include "model/layer.h"

// From the router's scores for one row, to the layer's `used` ids, ascending, and their weights.
void bq_route(const bq_layer *layer, const float *scores, int32_t *ids, float *weights);
