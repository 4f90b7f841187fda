// Three stages: rotate queries and keys and store keys and values; attend; merge the blocks that were split.
// Prefill reads its own keys back from the pool, so a token's result does not depend on how its prompt was chunked.
#include "backends/cpu/attention.h"

#include <math.h>

#include "backends/cpu/segment.h"
#include "core/numbers.h"
#include "model/kv.h"
#include "model/rope.h"

// A span with a single block per KV head has too few blocks to keep the threads busy, so its segments become separate
// tasks, for as long as their results fit these bounds.
enum { MAX_SPLIT_TASKS = 4096, SPLIT_FLOATS = 4 << 20 };

typedef struct {
    bq_query_block block;
    int start;      // of the one segment, if split
    float *partial; // where that segment's result goes; NULL if the task walks every segment
} task;

struct bq_attention_plan {
    const bq_batch *batch;
    float *angles; // [rows][cosines, then sines]
    task *tasks;
    int task_count;
    const task **splits; // the first task of each split block
    int split_count;
};

typedef struct {
    bq_segment_buffers buffers;
    float total[BQ_BLOCK_QUERIES * (BQ_MAX_HEAD_SIZE + 2)], later[BQ_BLOCK_QUERIES * (BQ_MAX_HEAD_SIZE + 2)];
} workspace;

typedef struct {
    bq_engine *engine;
    const bq_layer *layer;
    const bq_attention_plan *plan;
    bq_rows projected, out;
    bool attends; // or only stores keys and values
} attention;

static size_t most_tasks(const bq_architecture *a, int rows) {
    return (size_t)rows * a->kv_heads * bq_ceil_div(a->heads / a->kv_heads, BQ_BLOCK_QUERIES) + MAX_SPLIT_TASKS;
}

size_t bq_attention_scratch_bytes(const bq_architecture *a, int rows) {
    return sizeof(bq_attention_plan) + ((size_t)rows * a->rope_dimensions + SPLIT_FLOATS) * sizeof(float) +
           most_tasks(a, rows) * sizeof(task) + MAX_SPLIT_TASKS * sizeof(task *);
}

size_t bq_attention_workspace_bytes(void) { return sizeof(workspace); }

static int sum_floats(const bq_architecture *a, int queries) { return 2 * BQ_BLOCK_QUERIES + queries * a->head_size; }

static bq_weighted_sum sum_at(float *floats) {
    return (bq_weighted_sum){
        .largest = floats, .weight = floats + BQ_BLOCK_QUERIES, .values = floats + 2 * BQ_BLOCK_QUERIES};
}

static int block_end(const bq_architecture *a, const bq_query_block *block) {
    return bq_visible(a, block, block->count - 1);
}

static bool divide_work(bq_engine *engine, bq_attention_plan *plan) {
    const bq_architecture *a = &engine->architecture;
    size_t floats_left = SPLIT_FLOATS, splits_left = MAX_SPLIT_TASKS;
    for (int s = 0; s < plan->batch->span_count; s++) {
        const bq_span *span = &plan->batch->spans[s];
        const int queries = span->token_count * (a->heads / a->kv_heads);
        const size_t segments = bq_ceil_div(span->position + span->token_count, BQ_SEGMENT_TOKENS);
        for (int head = 0; head < a->kv_heads; head++)
            for (int first = 0; first < queries; first += BQ_BLOCK_QUERIES) {
                bq_query_block block = {span, plan->batch->first_rows[s], head, first,
                                        bq_min(BQ_BLOCK_QUERIES, queries - first)};
                const size_t floats = sum_floats(a, block.count);
                if (queries > BQ_BLOCK_QUERIES || segments == 1 || segments > splits_left ||
                    segments * floats > floats_left) {
                    plan->tasks[plan->task_count++] = (task){.block = block};
                    continue;
                }
                float *partials = bq_arena_take(&engine->scratch, segments * floats * sizeof(float));
                if (!partials) return false;
                splits_left -= segments, floats_left -= segments * floats;
                plan->splits[plan->split_count++] = &plan->tasks[plan->task_count];
                for (size_t i = 0; i < segments; i++)
                    plan->tasks[plan->task_count++] = (task){block, (int)i * BQ_SEGMENT_TOKENS, partials + i * floats};
            }
    }
    return true;
}

bq_attention_plan *bq_attention_prepare(bq_engine *engine, const bq_batch *batch) {
    const bq_architecture *a = &engine->architecture;
    bq_arena *scratch = &engine->scratch;
    bq_attention_plan *plan = bq_arena_take(scratch, sizeof *plan);
    if (!plan) return NULL;
    *plan = (bq_attention_plan){.batch = batch};
    plan->angles = bq_arena_take(scratch, sizeof(float) * batch->rows * a->rope_dimensions);
    plan->tasks = bq_arena_take(scratch, most_tasks(a, batch->rows) * sizeof(task));
    plan->splits = bq_arena_take(scratch, MAX_SPLIT_TASKS * sizeof(task *));
    if (!plan->angles || !plan->tasks || !plan->splits || !divide_work(engine, plan)) return NULL;

    for (int row = 0; row < batch->rows; row++)
        bq_rope_token_angles(engine, batch->places[row].position, plan->angles + row * a->rope_dimensions);
    return plan;
}

static void add_bias(const attention *job, int input, float *values, int first, int count) {
    if (job->engine->architecture.attention_bias)
        job->engine->kernels->blend(values, 1, job->layer->biases[input] + first, 1, count);
}

static void normalise_and_turn(const attention *job, float *head, const float *norm, int row) {
    const bq_architecture *a = &job->engine->architecture;
    if (a->qk_norm) job->engine->kernels->rms_norm(head, head, norm, a->norm_epsilon, a->head_size);
    bq_rope_turn(head, job->plan->angles + row * a->rope_dimensions, a->rope_dimensions, a->rope_adjacent);
}

static float *query_at(const attention *job, int row, int head) {
    const bq_architecture *a = &job->engine->architecture;
    return bq_row(job->projected, row) + head * (a->head_size << a->gated_attention);
}

// An item is one row's KV head, with the queries that read it.
static void place_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const attention *job = context;
    const bq_engine *engine = job->engine;
    const bq_architecture *a = &engine->architecture;
    const int group = a->heads / a->kv_heads;
    for (int item = begin; item < end; item++) {
        const int row = item / a->kv_heads, kv_head = item % a->kv_heads;
        const bq_place place = job->plan->batch->places[row];
        for (int head = kv_head * group; job->attends && head < (kv_head + 1) * group; head++) {
            float *query = query_at(job, row, head);
            const int length = a->head_size << a->gated_attention;
            add_bias(job, BQ_QUERY, query, head * length, length);
            normalise_and_turn(job, query, job->layer->query_norm, row);
            engine->kernels->scale(query, query, 1 / sqrtf((float)a->head_size), a->head_size);
            bq_kv_change_basis(engine, query);
        }
        float *key = bq_row(job->projected, row) + bq_query_width(a) + kv_head * a->head_size;
        add_bias(job, BQ_KEY, key, kv_head * a->head_size, a->head_size);
        add_bias(job, BQ_VALUE, key + bq_kv_width(a), kv_head * a->head_size, a->head_size);
        normalise_and_turn(job, key, job->layer->key_norm, row);
        bq_kv_store(engine, bq_kv_tile(engine, job->layer, place.span->pages, place.position, kv_head), place.position,
                    key, key + bq_kv_width(a));
    }
}

typedef struct {
    int row, head;
} query_place;

static query_place locate(const bq_architecture *a, const bq_query_block *block, int index) {
    const int group = a->heads / a->kv_heads, query = block->first + index;
    return (query_place){block->first_row + query / group, block->kv_head * group + query % group};
}

static void write_outputs(const attention *job, const bq_query_block *block, bq_weighted_sum total) {
    const bq_engine *engine = job->engine;
    const int size = engine->architecture.head_size;
    for (int i = 0; i < block->count; i++) {
        query_place at = locate(&engine->architecture, block, i);
        float *out = bq_row(job->out, at.row) + at.head * size;
        engine->kernels->scale(out, total.values + i * size, 1 / total.weight[i], size);
        bq_kv_change_basis(engine, out);
        if (engine->architecture.gated_attention)
            engine->kernels->sigmoid_gate(out, out, query_at(job, at.row, at.head) + size, size);
    }
}

static void run_tasks(void *context, int begin, int end, int thread) {
    const attention *job = context;
    const bq_engine *engine = job->engine;
    const bq_architecture *a = &engine->architecture;
    workspace *own = bq_workspace(engine, thread);
    for (const task *first = job->plan->tasks + begin, *next = first; next < job->plan->tasks + end; next++) {
        const bq_query_block *block = &next->block;
        const bool has_queries = next > first && next->start > 0; // from the block's previous segment
        for (int i = 0; !has_queries && i < block->count; i++) {
            query_place at = locate(a, block, i);
            bq_segment_set_query(engine, &own->buffers, i, block->count, query_at(job, at.row, at.head));
        }
        bq_weighted_sum total = sum_at(next->partial ? next->partial : own->total);
        bq_segment_attend(engine, job->layer, block, next->start, &own->buffers, total);
        if (next->partial) continue;
        for (int start = BQ_SEGMENT_TOKENS; start < block_end(a, block); start += BQ_SEGMENT_TOKENS) {
            bq_segment_attend(engine, job->layer, block, start, &own->buffers, sum_at(own->later));
            bq_segment_merge(engine, total, sum_at(own->later), block->count);
        }
        write_outputs(job, block, total);
    }
}

static void merge_splits(void *context, int begin, int end, int thread) {
    (void)thread;
    const attention *job = context;
    for (int split = begin; split < end; split++) {
        const task *first = job->plan->splits[split];
        const int segments = bq_ceil_div(block_end(&job->engine->architecture, &first->block), BQ_SEGMENT_TOKENS);
        for (int i = 1; i < segments; i++)
            bq_segment_merge(job->engine, sum_at(first->partial), sum_at(first[i].partial), first->block.count);
        write_outputs(job, &first->block, sum_at(first->partial));
    }
}

void bq_attend(bq_engine *engine, const bq_layer *layer, const bq_attention_plan *plan, bq_rows projected,
               bq_rows out) {
    attention job = {engine, layer, plan, projected, out, .attends = true};
    bq_run(engine, BQ_STAGE_ATTENTION, place_heads, &job, plan->batch->rows * engine->architecture.kv_heads);
    bq_run(engine, BQ_STAGE_ATTENTION, run_tasks, &job, plan->task_count);
    bq_run(engine, BQ_STAGE_ATTENTION, merge_splits, &job, plan->split_count);
}

void bq_store_keys(bq_engine *engine, const bq_layer *layer, const bq_attention_plan *plan, bq_rows projected) {
    attention job = {engine, layer, plan, projected, .attends = false};
    bq_run(engine, BQ_STAGE_ATTENTION, place_heads, &job, plan->batch->rows * engine->architecture.kv_heads);
}
