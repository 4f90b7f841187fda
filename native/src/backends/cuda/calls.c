// The engine's calls on a GPU: check, describe the work, launch it or replay its graph, and wait.
#include "backends/cuda/batch.h"
#include "backends/cuda/launch.h"
#include "core/numbers.h"
#include "model/draft_head.h"
#include "model/rope.h"
#include "model/state.h"
#include "model/step.h"

// Past this many rows the kernels take far longer than launching them does.
enum { MOST_GRAPH_ROWS = 64 };

static void launch(const bq_engine *engine, const bq_gpu_batch *batch, bool of_head) {
    (of_head ? bq_gpu_launch_head : bq_gpu_launch_trunk)(engine, batch);
}

// A shape's graph is recorded when it first comes up, in place of the one that has rested longest.
static bq_gpu_graph *graph_for(const bq_engine *engine, const bq_gpu_batch *batch, bool of_head) {
    bq_gpu *gpu = engine->gpu;
    bq_gpu_graph *oldest = gpu->graphs;
    for (bq_gpu_graph *graph = gpu->graphs; graph < gpu->graphs + BQ_GPU_GRAPHS; graph++) {
        if (graph->handle && graph->of_head == of_head && graph->spans == batch->span_count &&
            graph->rows == batch->row_count && graph->task_slots == batch->task_slots)
            return graph;
        if (graph->last_used < oldest->last_used) oldest = graph;
    }
    if (oldest->handle) gpu->driver->free_graph(oldest->handle);
    gpu->driver->begin_graph(gpu->stream);
    launch(engine, batch, of_head);
    *oldest = (bq_gpu_graph){.handle = gpu->driver->end_graph(gpu->stream),
                             .of_head = of_head,
                             .spans = batch->span_count,
                             .rows = batch->row_count,
                             .task_slots = batch->task_slots};
    return oldest;
}

static bool run(bq_engine *engine, const bq_gpu_batch *batch, bool of_head, bq_logits *logits) {
    bq_gpu *gpu = engine->gpu;
    bq_gpu_send(gpu);
    if (batch->logit_count == batch->row_count && batch->row_count <= MOST_GRAPH_ROWS) {
        bq_gpu_graph *graph = graph_for(engine, batch, of_head);
        graph->last_used = gpu->progress;
        if (graph->handle) gpu->driver->run_graph(gpu->stream, graph->handle);
    } else {
        launch(engine, batch, of_head);
    }
    bq_gpu_copy(gpu, gpu->host_logits, gpu->logits.values, batch->logit_count * gpu->logits.pitch * sizeof(float));
    *logits = (bq_logits){gpu->host_logits, batch->logit_count, (int32_t)gpu->logits.pitch};
    return bq_gpu_finish(gpu);
}

static void route_hidden_rows(const bq_engine *engine, const bq_span *span, bq_gpu_row *rows) {
    bq_gpu_row *last_certain = rows + span->token_count - span->draft_rows - 1;
    rows->hidden_in = bq_state_hidden(engine, span->state, 0);
    for (int drafts = 0; drafts <= span->draft_rows; drafts++)
        last_certain[drafts].hidden_out = bq_state_hidden(engine, span->state, drafts);
}

bool bq_gpu_step(bq_engine *engine, const bq_span *spans, int span_count, bq_logits *logits) {
    bq_gpu_letter letter;
    if (!bq_step_check(engine, spans, span_count) || !bq_states_reach(engine, spans, span_count) ||
        !bq_gpu_write_batch(engine, spans, span_count, &letter))
        return false;
    for (int s = 0; s < span_count; s++) {
        letter.spans[s].replays = bq_state_enter(engine, &spans[s]);
        if (engine->architecture.draft_head)
            route_hidden_rows(engine, &spans[s], letter.rows + letter.spans[s].first_row);
    }
    return run(engine, &letter.batch, false, logits);
}

bool bq_gpu_draft(bq_engine *engine, const bq_span *spans, int span_count, bool chained, bq_logits *logits) {
    bq_gpu_letter letter;
    if (!bq_step_check(engine, spans, span_count) || !bq_gpu_write_batch(engine, spans, span_count, &letter))
        return false;
    for (int s = 0; s < span_count; s++) {
        if (!(letter.rows[s].hidden_in = bq_draft_head_input(engine, &spans[s], chained))) return false;
        letter.rows[s].hidden_out = bq_state_chained_hidden(engine, spans[s].state);
    }
    return run(engine, &letter.batch, true, logits);
}

bool bq_gpu_settle(bq_engine *engine, int state, int position) {
    const bq_span empty = {.position = position, .state = state};
    bq_gpu_letter letter;
    if (!bq_gpu_write_batch(engine, &empty, 1, &letter)) return false;
    if (!(letter.spans->replays = bq_state_enter(engine, &empty))) return true;
    bq_gpu_send(engine->gpu);
    for (int l = 0; l < engine->architecture.layers; l++)
        if (engine->layers[l].recurrent) bq_gpu_launch_delta_net(engine, &letter.batch, &engine->layers[l]);
    return bq_gpu_finish(engine->gpu);
}

static const int *enclose_pages(bq_gpu *gpu, const bq_cells *cells, int count) {
    return bq_gpu_enclose(gpu, cells->pages, bq_ceil_div(cells->position + count, BQ_PAGE_TOKENS) * sizeof(int));
}

bool bq_gpu_move_cells(bq_engine *engine, const bq_cells *to, const bq_cells *from, int count) {
    const bq_architecture *a = &engine->architecture;
    bq_gpu *gpu = engine->gpu;
    float angles[BQ_MAX_HEAD_SIZE];
    bq_rope_angles(engine, to->position - from->position, angles);
    bq_gpu_move job = {.kv = bq_gpu_kv_of(engine, 0),
                       .to = to->position,
                       .from = from->position,
                       .count = count,
                       .head_size = a->head_size,
                       .rope_dimensions = a->rope_dimensions};
    if (!(job.tiles = (int)(job.kv.page_bytes / job.kv.tile_bytes))) return true;
    gpu->outbox.used = 0;
    if (job.to != job.from) job.angles = bq_gpu_enclose(gpu, angles, a->rope_dimensions * sizeof *angles);
    if (!(job.to_pages = enclose_pages(gpu, to, count)) || !(job.from_pages = enclose_pages(gpu, from, count)))
        return false;
    bq_gpu_send(gpu);
    gpu->driver->move_cells(gpu->stream, &job);
    return bq_gpu_finish(gpu);
}
