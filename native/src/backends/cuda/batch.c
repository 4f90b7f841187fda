// Sends a batch to the device in one copy, and records or replays the launches of its walk.
#include "backends/cuda/gpu.h"
#include "core/numbers.h"
#include "model/spans.h"

enum {
    // A short span has too few queries to fill a card, so its segments become separate tasks, while there is room.
    SPLIT_UP_TO_TOKENS = 16,
    SPLIT_TASKS = 1024,
    TABLE_ENTRIES = 1 << 20, // 256 contexts of 262,144 tokens
    // Past this many rows the kernels take far longer than launching them does.
    MOST_GRAPH_ROWS = 64,
};

static int query_blocks(const bq_attention_spec *a, int tokens) {
    return bq_ceil_div(tokens * (a->heads / a->kv_heads), BQ_GPU_BLOCK_QUERIES);
}

size_t bq_gpu_batch_bytes(const bq_engine *engine) {
    const size_t spans = engine->capacity.max_rows + 2, task_bytes = spans * sizeof(bq_gpu_tasks) + BQ_CACHE_LINE;
    return bq_round_up(bq_batch_bytes(engine) + engine->kind_count * task_bytes + TABLE_ENTRIES * sizeof(int) +
                           spans * BQ_CACHE_LINE,
                       BQ_CACHE_LINE);
}

size_t bq_gpu_partials_bytes(const bq_engine *engine) {
    size_t most = 0;
    for (int k = 0; k < engine->kind_count; k++) {
        const bq_attention_spec *a = engine->kinds[k].spec;
        const size_t tasks = (size_t)engine->capacity.max_rows * query_blocks(a, 1) + SPLIT_TASKS;
        const size_t bytes = sizeof(float) * tasks * a->kv_heads * BQ_GPU_BLOCK_QUERIES * (a->head_size + 2);
        if (bytes > most) most = bytes;
    }
    return most;
}

static void *on_device(const bq_engine *engine, const void *in_room) {
    return engine->buffers[BQ_BACKEND_SCRATCH].base + ((const uint8_t *)in_room - engine->batch_room.base);
}

static const bq_gpu_tasks *plan_tasks(bq_engine *engine, const bq_attention_spec *a, const bq_batch *batch) {
    bq_gpu_tasks *tasks = bq_arena_take(&engine->batch_room, (batch->span_count + 1) * sizeof *tasks);
    tasks->first = 0;
    for (int s = 0, spare_tasks = SPLIT_TASKS; s < batch->span_count; s++) {
        const bq_batch_span *span = &batch->spans[s];
        const int blocks = query_blocks(a, span->tokens),
                  segments = bq_ceil_div(span->position + span->tokens, BQ_SEGMENT_TOKENS);
        const bool splits = span->tokens <= SPLIT_UP_TO_TOKENS && (int64_t)blocks * (segments - 1) <= spare_tasks;
        tasks[s].splits = splits ? segments : 1;
        tasks[s + 1].first = tasks[s].first + blocks * tasks[s].splits;
        spare_tasks -= blocks * (tasks[s].splits - 1);
    }
    return on_device(engine, tasks);
}

// The page tables come last. So all that a kernel's argument points to has an address that only the counts decide.
bool bq_gpu_begin(bq_engine *engine, bq_batch *batch) {
    bq_gpu *gpu = bq_gpu_of(engine);
    bq_arena *room = &engine->batch_room;
    for (int k = 0; k < engine->kind_count; k++) {
        gpu->tasks[k] = plan_tasks(engine, engine->kinds[k].spec, batch);
        batch->angles[k] = on_device(engine, batch->angles[k]);
    }
    for (bq_batch_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        if (!span->page_count) continue;
        int32_t *pages = bq_arena_take(room, span->page_count * sizeof *pages);
        if (!pages) return false;
        span->pages = on_device(engine, memcpy(pages, span->pages, span->page_count * sizeof *pages));
    }
    batch->spans = on_device(engine, batch->spans), batch->rows = on_device(engine, batch->rows);
    batch->outputs = on_device(engine, batch->outputs);
    engine->backend->copy(engine, on_device(engine, room->base), room->base, room->used);
    return true;
}

// A shape's graph is recorded when it first comes up, in place of the one that has rested longest.
static bq_gpu_graph *graph_for(bq_engine *engine, const bq_batch *batch, bq_walk *walk) {
    bq_gpu *gpu = bq_gpu_of(engine);
    bq_gpu_graph wanted = {.shape = {batch->layers, batch->span_count, batch->row_count, batch->gives_logits}};
    bq_gpu_graph *oldest = gpu->graphs;
    for (bq_gpu_graph *graph = gpu->graphs; graph < gpu->graphs + BQ_GPU_GRAPHS; graph++) {
        if (graph->handle && !memcmp(&graph->shape, &wanted.shape, sizeof wanted.shape)) return graph;
        if (graph->last_used < oldest->last_used) oldest = graph;
    }
    if (oldest->handle) gpu->driver->free_graph(oldest->handle);
    gpu->driver->begin_graph(gpu->stream);
    walk(engine, batch);
    wanted.handle = gpu->driver->end_graph(gpu->stream);
    *oldest = wanted;
    return oldest;
}

void bq_gpu_run(bq_engine *engine, const bq_batch *batch, bq_walk *walk) {
    bq_gpu *gpu = bq_gpu_of(engine);
    if (batch->output_count < batch->row_count || batch->row_count > MOST_GRAPH_ROWS) {
        walk(engine, batch);
        return;
    }
    bq_gpu_graph *graph = graph_for(engine, batch, walk);
    graph->last_used = gpu->progress;
    if (graph->handle) gpu->driver->run_graph(gpu->stream, graph->handle);
}
