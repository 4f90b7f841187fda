// The two halves of a layer, each over a back end's operations.
#pragma once

#include "model/engine.h"

static inline bq_output bq_stored(bq_rows rows) { return (bq_output){rows, .scale = 1}; }

// Takes every row of `residual` through the layer's mixer, to `mixed`.
void bq_mix(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);

// Each adds its result to the first rows of the residual stream: the mixer's from `mixed`, and then the FFN's.
void bq_end_mixer(bq_engine *engine, const bq_layer *layer, int rows);
void bq_feed_forward(bq_engine *engine, const bq_layer *layer, int rows);

// Gives the batch's layers their own embeddings of its tokens, in `layer_inputs`. They depend on nothing else, so a
// range of layers can begin anywhere.
void bq_embed_for_layers(bq_engine *engine, const bq_batch *batch);
