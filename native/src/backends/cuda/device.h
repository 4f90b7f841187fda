// An engine's holdings on a GPU, shared by the files of this folder.
#pragma once

#include "backends/cuda/driver.h"
#include "backends/cuda/gpu.h"

enum { BQ_GPU_GRAPHS = 128 };

// Each is one allocation. Those before BQ_GPU_WEIGHTS are the scratch.
typedef enum {
    BQ_GPU_RESIDUAL,
    BQ_GPU_PROJECTED,
    BQ_GPU_MIXED,
    BQ_GPU_LOGITS,
    BQ_GPU_PARTIALS,
    BQ_GPU_BATCH,
    BQ_GPU_FORMS,
    BQ_GPU_WEIGHTS = BQ_GPU_FORMS + BQ_GPU_SHARED_INPUTS,
    BQ_GPU_PAGES,
    BQ_GPU_STATES,
    BQ_GPU_DRAFT_LOGS,
    BQ_GPU_BUFFERS
} bq_gpu_buffer;

typedef struct {
    void *handle;
    bool of_head;
    int spans, rows, task_slots;
    uint64_t last_used;
} bq_gpu_graph;

struct bq_gpu {
    const bq_gpu_driver *driver;
    bq_gpu_stream *stream;
    void *buffers[BQ_GPU_BUFFERS];
    bq_gpu_rows residual, projected, mixed, logits;
    bq_arena weights;
    const uint8_t *floats; // the copy of the engine's own arena

    // Page-locked twins of BQ_GPU_BATCH and BQ_GPU_LOGITS, on the host.
    bq_arena outbox;
    float *host_logits;

    bq_gpu_graph graphs[BQ_GPU_GRAPHS];
    _Atomic uint64_t progress;
};

// Waits for all work asked of the device so far.
bool bq_gpu_finish(bq_gpu *gpu);

// Where the device has one of the engine's arrays of floats, or NULL for NULL.
static inline const float *bq_gpu_floats(const bq_engine *engine, const float *values) {
    return values ? (const float *)(engine->gpu->floats + ((const uint8_t *)values - engine->weights.base)) : NULL;
}

bq_gpu_matrix bq_gpu_matrix_of(const bq_engine *engine, const bq_matrix *matrix);
