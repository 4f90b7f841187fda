// Three stages: rotate queries and keys and store keys and values; attend; merge the blocks that were split.
// Prefill reads its own keys back from the pool, so a token's result does not depend on how its prompt was chunked.
#include "backends/cpu/attention.h"

#include <math.h>

#include "backends/cpu/cells.h"
#include "backends/cpu/segment.h"
#include "core/portable_math.h"

// A span with a single block per KV head has too few blocks to keep the threads busy, so its segments become separate
// tasks, for as long as their results fit these bounds.
enum { MAX_SPLIT_TASKS = 4096, SPLIT_FLOATS = 4 << 20 };

typedef struct {
    bq_query_block block;
    int start;      // of its first segment, or if split its only one
    float *partial; // where that segment's result goes; NULL if the task walks every segment
} task;

struct bq_attention_plan {
    _Alignas(BQ_CACHE_LINE) float partials[SPLIT_FLOATS];
    const task *splits[MAX_SPLIT_TASKS]; // the first task of each split block
    int split_count, task_count;
    task tasks[];
};

typedef struct {
    bq_segment_buffers buffers;
    float total[BQ_BLOCK_QUERIES * (BQ_MAX_HEAD_SIZE + 2)], later[BQ_BLOCK_QUERIES * (BQ_MAX_HEAD_SIZE + 2)];
} workspace;

typedef struct {
    bq_engine *engine;
    const bq_layer *layer;
    const bq_attention_spec *spec;
    const bq_batch *batch;
    const bq_attention_plan *plan;
    bool attends; // or only stores keys and values
} attention;

size_t bq_attention_plan_bytes(const bq_attention_spec *a, int rows) {
    const size_t blocks = (size_t)rows * a->kv_heads * bq_ceil_div(a->heads / a->kv_heads, BQ_BLOCK_QUERIES);
    return sizeof(bq_attention_plan) + (blocks + MAX_SPLIT_TASKS) * sizeof(task);
}

int bq_attention_workspace_bytes(void) { return sizeof(workspace); }

static int sum_floats(const bq_attention_spec *a, int queries) { return 2 * BQ_BLOCK_QUERIES + queries * a->head_size; }

static bq_weighted_sum sum_at(float *floats) {
    return (bq_weighted_sum){
        .largest = floats, .weight = floats + BQ_BLOCK_QUERIES, .values = floats + 2 * BQ_BLOCK_QUERIES};
}

static int block_end(const bq_attention_spec *a, const bq_query_block *block) {
    return bq_visible(a, block, block->count - 1);
}

static int block_start(const bq_attention_spec *a, const bq_query_block *block) {
    return bq_first_visible(a, block, 0) / BQ_SEGMENT_TOKENS * BQ_SEGMENT_TOKENS;
}

static int segments_of(const bq_attention_spec *a, const bq_query_block *block) {
    return bq_ceil_div(block_end(a, block) - block_start(a, block), BQ_SEGMENT_TOKENS);
}

void bq_plan_attention(bq_attention_plan *plan, const bq_attention_spec *a, const bq_batch *batch) {
    size_t floats_used = 0, splits_left = MAX_SPLIT_TASKS;
    plan->split_count = plan->task_count = 0;
    for (const bq_batch_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const int queries = span->tokens * (a->heads / a->kv_heads);
        for (int head = 0; head < a->kv_heads; head++)
            for (int first = 0; first < queries; first += BQ_BLOCK_QUERIES) {
                bq_query_block block = {span, head, first, bq_min(BQ_BLOCK_QUERIES, queries - first)};
                const size_t floats = sum_floats(a, block.count), segments = segments_of(a, &block);
                const int start = block_start(a, &block);
                if (queries > BQ_BLOCK_QUERIES || segments == 1 || segments > splits_left ||
                    segments * floats > SPLIT_FLOATS - floats_used) {
                    plan->tasks[plan->task_count++] = (task){block, start, NULL};
                    continue;
                }
                splits_left -= segments;
                plan->splits[plan->split_count++] = &plan->tasks[plan->task_count];
                for (size_t i = 0; i < segments; i++, floats_used += floats)
                    plan->tasks[plan->task_count++] =
                        (task){block, start + (int)i * BQ_SEGMENT_TOKENS, plan->partials + floats_used};
            }
    }
}

static void add_bias(const attention *job, int input, float *values, int first, int count) {
    if (job->spec->bias) bq_kernels_of(job->engine)->blend(values, 1, job->layer->biases[input] + first, 1, count);
}

static void normalise_and_turn(const attention *job, float *head, bq_norm norm, int row) {
    const bq_rope_spec *rope = &job->spec->rope;
    if (job->spec->qk_norm) bq_normalise(job->engine, head, head, norm, job->spec->head_size);
    bq_rope_turn(head, job->batch->angles[job->layer->attention_kind] + row * rope->dimensions, rope->dimensions,
                 rope->adjacent);
}

static float *query_at(const attention *job, int row, int head) {
    const bq_attention_spec *a = job->spec;
    return bq_row(job->engine->projected, row) + head * (a->head_size << a->gated);
}

static float query_scale(const bq_attention_spec *a, int position) {
    if (!a->query_growth) return a->score_scale;
    const int periods = position / a->growth_period;
    return (float)(a->score_scale * (1 + a->query_growth * bq_log(1 + periods)));
}

static void place_cell(const attention *job, int row, int kv_head) {
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const bq_attention_spec *a = job->spec;
    const bq_batch_row *place = &job->batch->rows[row];
    const int size = a->head_size;
    float *key = bq_row(job->engine->projected, row) + bq_query_width(a) + kv_head * size,
          *value = key + bq_kv_width(a);
    add_bias(job, BQ_KEY, key, kv_head * size, size);
    if (a->values_from_keys)
        memcpy(value, key, size * sizeof *value);
    else
        add_bias(job, BQ_VALUE, value, kv_head * size, size);
    if (a->value_norm)
        kernels->scale(value, value,
                       1 / sqrtf(kernels->dot(value, value, size) / (float)size + job->layer->spec.norm.epsilon), size);
    normalise_and_turn(job, key, job->layer->key_norm, row);
    uint8_t *tile = bq_kv_tile(job->engine, job->layer, &job->batch->spans[place->span], place->position, kv_head);
    bq_store_cell(job->engine, job->layer, tile, place->position, key, value);
}

// An item is one row's KV head, with the queries that read it.
static void place_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const attention *job = context;
    const bq_engine *engine = job->engine;
    const bq_attention_spec *a = job->spec;
    const int group = a->heads / a->kv_heads;
    for (int item = begin; item < end; item++) {
        const int row = item / a->kv_heads, kv_head = item % a->kv_heads;
        const float scale = query_scale(a, job->batch->rows[row].position);
        for (int head = kv_head * group; job->attends && head < (kv_head + 1) * group; head++) {
            float *query = query_at(job, row, head);
            const int length = a->head_size << a->gated;
            add_bias(job, BQ_QUERY, query, head * length, length);
            normalise_and_turn(job, query, job->layer->query_norm, row);
            bq_kernels_of(engine)->scale(query, query, scale, a->head_size);
            bq_change_basis(engine, query, a->head_size);
        }
        if (!a->shares_kv) place_cell(job, row, kv_head);
    }
}

typedef struct {
    int row, head;
} query_place;

static query_place locate(const bq_attention_spec *a, const bq_query_block *block, int index) {
    const int group = a->heads / a->kv_heads, query = block->first + index;
    return (query_place){block->span->first_row + query / group, block->kv_head * group + query % group};
}

// After the batch's last layer, only the rows that leave are read.
static bool is_read(const attention *job, const bq_query_block *block) {
    const bq_batch *batch = job->batch;
    if (job->layer != &job->engine->layers[batch->layers.end - 1] || bq_head_follows(job->engine, batch->layers))
        return true;
    return locate(job->spec, block, block->count - 1).row >= block->span->first_row + block->span->first_wanted;
}

static void write_outputs(const attention *job, const bq_query_block *block, bq_weighted_sum total) {
    const bq_engine *engine = job->engine;
    const int size = job->spec->head_size;
    for (int i = 0; i < block->count; i++) {
        query_place at = locate(job->spec, block, i);
        float *out = bq_row(engine->mixed, at.row) + at.head * size;
        if (job->spec->sinks) total.weight[i] += (float)bq_exp(job->layer->sinks[at.head] - total.largest[i]);
        bq_kernels_of(engine)->scale(out, total.values + i * size, 1 / total.weight[i], size);
        bq_change_basis(engine, out, size);
        if (job->spec->gated)
            bq_kernels_of(engine)->sigmoid_gate(out, out, query_at(job, at.row, at.head) + size, size);
    }
}

static void run_tasks(void *context, int begin, int end, int thread) {
    const attention *job = context;
    const bq_engine *engine = job->engine;
    const bq_attention_spec *a = job->spec;
    workspace *own = bq_workspace(engine, thread);
    for (const task *first = job->plan->tasks + begin, *next = first; next < job->plan->tasks + end; next++) {
        const bq_query_block *block = &next->block;
        if (!is_read(job, block)) continue;
        const bool has_queries =
            next > first && next->start > block_start(a, block); // from the block's previous segment
        if (next->partial && !has_queries) bq_segment_prefetch(engine, job->layer, block, next->start);
        for (int i = 0; !has_queries && i < block->count; i++) {
            query_place at = locate(a, block, i);
            bq_segment_set_query(engine, &own->buffers, i, block->count, query_at(job, at.row, at.head), a->head_size);
        }
        bq_weighted_sum total = sum_at(next->partial ? next->partial : own->total);
        bq_segment_attend(engine, job->layer, block, next->start, &own->buffers, total);
        if (next->partial) continue;
        for (int start = next->start + BQ_SEGMENT_TOKENS; start < block_end(a, block); start += BQ_SEGMENT_TOKENS) {
            bq_segment_attend(engine, job->layer, block, start, &own->buffers, sum_at(own->later));
            bq_segment_merge(engine, total, sum_at(own->later), block->count, a->head_size);
        }
        write_outputs(job, block, total);
    }
}

static void merge_splits(void *context, int begin, int end, int thread) {
    (void)thread;
    const attention *job = context;
    for (int split = begin; split < end; split++) {
        const task *first = job->plan->splits[split];
        if (!is_read(job, &first->block)) continue;
        const int segments = segments_of(job->spec, &first->block);
        for (int i = 1; i < segments; i++)
            bq_segment_merge(job->engine, sum_at(first->partial), sum_at(first[i].partial), first->block.count,
                             job->spec->head_size);
        write_outputs(job, &first->block, sum_at(first->partial));
    }
}

static void run(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, bool attends) {
    attention job = {engine, layer, &layer->spec.attention, batch, bq_cpu_of(engine)->plans[layer->attention_kind],
                     attends};
    bq_run(engine, BQ_STAGE_ATTENTION, place_heads, &job, batch->row_count * job.spec->kv_heads);
    if (!attends) return;
    bq_run(engine, BQ_STAGE_ATTENTION, run_tasks, &job, job.plan->task_count);
    bq_run(engine, BQ_STAGE_ATTENTION, merge_splits, &job, job.plan->split_count);
}

void bq_attend(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) { run(engine, batch, layer, true); }
void bq_store_keys(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    run(engine, batch, layer, false);
}
