#include "backends/cuda/batch.h"

#include "core/numbers.h"
#include "model/rope.h"
#include "model/state.h"

enum {
    // A short span has too few queries to fill a card, so its segments become separate tasks, while there is room.
    SPLIT_UP_TO_TOKENS = 16,
    SPLIT_TASKS = 1024,
    TABLE_ENTRIES = 1 << 20, // 256 contexts of 262,144 tokens
};

static int query_blocks(const bq_architecture *a, int tokens) {
    return bq_ceil_div(tokens * (a->heads / a->kv_heads), BQ_GPU_BLOCK_QUERIES);
}

size_t bq_gpu_most_tasks(const bq_architecture *a, int rows) { return (size_t)rows * query_blocks(a, 1) + SPLIT_TASKS; }

size_t bq_gpu_batch_bytes(const bq_architecture *a, int rows) {
    const size_t row_bytes =
        sizeof(bq_gpu_span) + sizeof(bq_gpu_row) + sizeof(int) + a->rope_dimensions * sizeof(float);
    return rows * row_bytes + (2 * bq_gpu_most_tasks(a, rows) + TABLE_ENTRIES) * sizeof(int) + 8 * BQ_CACHE_LINE;
}

static const void *on_device(const bq_gpu *gpu, const void *in_outbox) {
    return (const uint8_t *)gpu->buffers[BQ_GPU_BATCH] + ((const uint8_t *)in_outbox - gpu->outbox.base);
}

const void *bq_gpu_enclose(bq_gpu *gpu, const void *data, size_t bytes) {
    void *copy = bq_arena_take(&gpu->outbox, bytes);
    return copy ? on_device(gpu, memcpy(copy, data, bytes)) : NULL;
}

void bq_gpu_send(bq_gpu *gpu) { bq_gpu_copy(gpu, gpu->buffers[BQ_GPU_BATCH], gpu->outbox.base, gpu->outbox.used); }

static int pages_read(const bq_span *span) {
    return span->token_count ? bq_ceil_div(span->position + span->token_count, BQ_PAGE_TOKENS) : 0;
}

// Fills in the spans and the batch's counts. Returns the length of all page tables together.
static size_t write_spans(const bq_engine *engine, const bq_span *spans, bq_gpu_letter *letter) {
    bq_gpu_batch *batch = &letter->batch;
    size_t pages = 0;
    int tasks = 0, spare_tasks = SPLIT_TASKS;
    for (int s = 0; s < batch->span_count; s++) {
        const bq_span *span = &spans[s];
        const int blocks = query_blocks(&engine->architecture, span->token_count);
        int splits = bq_ceil_div(span->position + span->token_count, BQ_GPU_SEGMENT_TOKENS);
        if (span->token_count > SPLIT_UP_TO_TOKENS || (int64_t)blocks * (splits - 1) > spare_tasks) splits = 1;
        letter->spans[s] = (bq_gpu_span){.first_row = batch->row_count,
                                         .tokens = span->token_count,
                                         .position = span->position,
                                         .drafts = span->draft_rows,
                                         .first_page = (int)pages,
                                         .first_task = tasks,
                                         .splits = splits};
        if (engine->sizes.state_bytes) letter->spans[s].state = (float *)bq_state(engine, span->state);
        if (engine->sizes.draft_log_bytes && span->state < engine->capacity.drafting_states)
            letter->spans[s].log = (float *)bq_draft_log(engine, span->state);
        batch->row_count += span->token_count, batch->logit_count += span->logit_rows;
        pages += pages_read(span), tasks += blocks * splits, spare_tasks -= blocks * (splits - 1);
    }
    // Rounded up, so that a growing context needs a new graph only when it doubles.
    for (batch->task_slots = 1; batch->task_slots < tasks;) batch->task_slots *= 2;
    return pages;
}

bool bq_gpu_write_batch(bq_engine *engine, const bq_span *spans, int span_count, bq_gpu_letter *letter) {
    const bq_architecture *a = &engine->architecture;
    bq_gpu *gpu = engine->gpu;
    bq_gpu_batch *batch = &letter->batch;
    gpu->outbox.used = 0;
    *letter = (bq_gpu_letter){.batch.span_count = span_count};
    if (!(letter->spans = bq_arena_take(&gpu->outbox, span_count * sizeof *letter->spans))) return false;
    const size_t page_count = write_spans(engine, spans, letter);
    bq_gpu_row *rows = letter->rows = bq_arena_take(&gpu->outbox, batch->row_count * sizeof *rows);
    float *angles = bq_arena_take(&gpu->outbox, sizeof *angles * batch->row_count * a->rope_dimensions);
    int *logit_rows = bq_arena_take(&gpu->outbox, batch->logit_count * sizeof *logit_rows);
    int *task_spans = bq_arena_take(&gpu->outbox, batch->task_slots * sizeof *task_spans);
    int *pages = bq_arena_take(&gpu->outbox, page_count * sizeof *pages);
    if (!rows || !angles || !logit_rows || !task_spans || !pages) return false;
    batch->spans = on_device(gpu, letter->spans), batch->rows = on_device(gpu, rows);
    batch->angles = on_device(gpu, angles), batch->logit_rows = on_device(gpu, logit_rows);
    batch->task_spans = on_device(gpu, task_spans), batch->pages = on_device(gpu, pages);

    for (int task = 0; task < batch->task_slots; task++) task_spans[task] = -1;
    for (int s = 0, row = 0; s < span_count; s++) {
        const bq_span *span = &spans[s];
        for (int i = 0; i < query_blocks(a, span->token_count) * letter->spans[s].splits; i++) *task_spans++ = s;
        for (int i = 0; i < pages_read(span); i++) *pages++ = span->pages[i];
        for (int t = 0; t < span->token_count; t++, row++) {
            rows[row] = (bq_gpu_row){.span = s, .token = span->tokens[t], .position = span->position + t};
            bq_rope_token_angles(engine, span->position + t, angles + row * a->rope_dimensions);
            if (t >= span->token_count - span->logit_rows) *logit_rows++ = row;
        }
    }
    return true;
}
