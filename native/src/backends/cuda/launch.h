// The forward pass as a series of launches. It reads only a batch's counts and addresses, so a graph can record it.
#pragma once

#include "backends/cuda/device.h"

// Each leaves the batch's logits in the device's buffer.
void bq_gpu_launch_trunk(const bq_engine *engine, const bq_gpu_batch *batch);
void bq_gpu_launch_head(const bq_engine *engine, const bq_gpu_batch *batch);

void bq_gpu_launch_delta_net(const bq_engine *engine, const bq_gpu_batch *batch, const bq_layer *layer);

// The KV pool, from the given attention layer on.
bq_gpu_kv bq_gpu_kv_of(const bq_engine *engine, int index_of_kind);
