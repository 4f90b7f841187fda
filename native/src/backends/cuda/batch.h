// Describes a step to the device. The description is written in the outbox, and crosses in one copy.
#pragma once

#include "backends/cuda/device.h"

typedef struct {
    bq_gpu_batch batch;
    // The host's side of the batch, for the caller to complete before it is sent.
    bq_gpu_span *spans;
    bq_gpu_row *rows;
} bq_gpu_letter;

size_t bq_gpu_most_tasks(const bq_architecture *architecture, int rows);
size_t bq_gpu_batch_bytes(const bq_architecture *architecture, int rows);

// The spans have been checked. Batches with the same four counts get the same addresses, so they can share a graph.
bool bq_gpu_write_batch(bq_engine *engine, const bq_span *spans, int span_count, bq_gpu_letter *letter);

// Adds to the outbox, and returns the address that the copy will have on the device.
const void *bq_gpu_enclose(bq_gpu *gpu, const void *data, size_t bytes);

// The outbox must then rest until bq_gpu_finish().
void bq_gpu_send(bq_gpu *gpu);
