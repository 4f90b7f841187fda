// The host's side of the CUDA back end: what its files share.
#pragma once

#include "backends/cpu/pool.h"
#include "backends/cuda/driver.h"
#include "model/engine.h"

extern const bq_backend bq_cuda_backend;

enum { BQ_GPU_GRAPHS = 128 };

typedef struct {
    void *handle;
    struct {
        bq_layers layers;
        int spans, rows, gives_logits;
    } shape;
    uint64_t last_used;
} bq_gpu_graph;

typedef struct {
    const bq_gpu_driver *driver;
    bq_gpu_stream *stream;
    bq_pool *pool; // packs the weights
    bq_arena weights;

    // The backend's scratch is the twin of the engine's `batch_room`, and then attention's partial sums.
    float *partials;
    const bq_gpu_tasks *tasks[BQ_MAX_ATTENTION_KINDS];

    bq_gpu_graph graphs[BQ_GPU_GRAPHS];
    _Atomic uint64_t progress;
} bq_gpu;

static inline bq_gpu *bq_gpu_of(const bq_engine *engine) { return engine->device; }

// These fill the table of model/backend.h. In upload.c:
bool bq_gpu_load_matrix(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data);
const float *bq_gpu_load_floats(bq_engine *engine, const float *values, size_t count);

// In batch.c, with the sizes that a batch needs:
bool bq_gpu_begin(bq_engine *engine, bq_batch *batch);
void bq_gpu_run(bq_engine *engine, const bq_batch *batch, bq_walk *walk);
size_t bq_gpu_batch_bytes(const bq_engine *engine);
size_t bq_gpu_partials_bytes(const bq_engine *engine);

// In launch.c:
void bq_gpu_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding);
void bq_gpu_multiply(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output);
void bq_gpu_attend(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
void bq_gpu_delta_net(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
void bq_gpu_store_keys(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
void bq_gpu_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm);
void bq_gpu_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows);
void bq_gpu_move_cells(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, int count);

// Whether a format needs the layouts that read `bq_gpu_blocks`. That is so before it is widened if and only if after.
static inline bool bq_gpu_takes_blocks(bq_format format) {
    return format.minima || format.two_level || format.packing == BQ_4_BITS;
}
