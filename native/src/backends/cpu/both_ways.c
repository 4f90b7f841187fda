// Two stages: give each row its biases and turn its heads; attend. An item of the second is one head's run of queries
// in one span. It walks the span's keys in segments, so a query's result depends on its span and on nothing else.
#include "backends/cpu/both_ways.h"

#include <math.h>

#include "backends/cpu/cells.h"

enum {
    LARGEST_HEAD = BQ_MAX_HEAD_SIZE / 2,
    // A run is long, since it lays out every key anew. A block's scores stay in L1, with the segment's keys or values.
    RUN_QUERIES = 576,
    BLOCK_QUERIES = 12,
    SEGMENT_KEYS = 128,
    KEY_PITCH = SEGMENT_KEYS + BQ_LANES, // or the rows would share cache sets
};

// Heads are filled with zeros to whole vectors.
typedef struct {
    _Alignas(BQ_CACHE_LINE) float keys[LARGEST_HEAD * KEY_PITCH]; // [head size][keys]
    float values[SEGMENT_KEYS * LARGEST_HEAD], sums[RUN_QUERIES * LARGEST_HEAD];
    float scores[BLOCK_QUERIES][KEY_PITCH];
    float largest[RUN_QUERIES], weight[RUN_QUERIES];
} workspace;

typedef struct {
    const bq_engine *engine;
    const bq_layer *layer;
    const bq_attention_spec *spec;
    const bq_batch *batch;
    bool is_last; // so that only the rows that leave are read
} attention;

// Each pointer is to one head of the first row in `projected`.
typedef struct {
    const bq_kernel_table *kernels;
    const float *queries, *keys, *values;
    size_t pitch;
    int size, padded_size;
    workspace *own;
} run;

int bq_both_ways_workspace_bytes(void) { return sizeof(workspace); }

static void place_rows(void *context, int begin, int end, int thread) {
    (void)thread;
    const attention *job = context;
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const bq_attention_spec *a = job->spec;
    const int widths[] = {[BQ_QUERY] = bq_query_width(a), [BQ_KEY] = bq_kv_width(a), [BQ_VALUE] = bq_kv_width(a)};
    for (int row = begin; row < end; row++) {
        float *heads = bq_row(job->engine->projected, row);
        for (int i = 0, at = 0; a->bias && i < BQ_ATTENTION_INPUTS; at += widths[i++])
            kernels->blend(heads + at, 1, job->layer->biases[i], 1, widths[i]);
        for (int head = 0; a->rope.dimensions && head < a->heads + a->kv_heads; head++)
            bq_rope_turn(heads + head * a->head_size,
                         job->batch->angles[job->layer->attention_kind] + row * a->rope.dimensions, a->rope.dimensions,
                         a->rope.adjacent);
        kernels->scale(heads, heads, a->score_scale, widths[BQ_QUERY]);
    }
}

// A head's rows lie too far apart for the CPU to foresee them.
static void prefetch_head(const run *r, const float *head) {
    for (int i = 0; i < r->size; i += BQ_CACHE_LINE / sizeof(float)) __builtin_prefetch(head + i, 0, 2);
    __builtin_prefetch(head + r->size - 1, 0, 2);
}

static void prefetch_keys(const run *r, int begin, int end) {
    for (int key = begin; key < end; key++) {
        prefetch_head(r, r->keys + key * r->pitch);
        prefetch_head(r, r->values + key * r->pitch);
    }
}

static void lay_out_segment(const run *r, int start, int length) {
    for (int key = 0; key < length; key++) {
        const float *from = r->keys + (start + key) * r->pitch;
        float *value = r->own->values + key * r->padded_size;
        for (int i = 0; i < r->size; i++) r->own->keys[i * KEY_PITCH + key] = from[i];
        memcpy(value, r->values + (start + key) * r->pitch, r->size * sizeof(float));
        for (int i = r->size; i < r->padded_size; i++) value[i] = 0;
    }
    for (int i = 0; length % BQ_LANES && i < r->size; i++)
        memset(r->own->keys + i * KEY_PITCH + length, 0, BQ_LANES * sizeof(float));
}

// Turns scores into weights, relative to the largest score so far, and brings each query's sums to the same scale.
static void weigh(const run *r, int first, int count, int length) {
    workspace *own = r->own;
    float factors[BQ_LANES] = {0};
    for (int i = 0; i < count; i++) {
        const float before = own->largest[first + i], found = r->kernels->max(own->scores[i], length);
        own->largest[first + i] = found > before ? found : before;
        factors[i] = before - own->largest[first + i];
    }
    r->kernels->exp_sum(factors, factors, BQ_LANES, 0);
    for (int i = 0, query = first; i < count; i++, query++) {
        float *sums = own->sums + query * r->padded_size;
        if (own->weight[query] && factors[i] != 1) r->kernels->scale(sums, sums, factors[i], r->padded_size);
        // Whole vectors are quicker than a tail, and these terms are 0.
        const int padded = (int)bq_round_up(length, BQ_LANES);
        for (int key = length; key < padded; key++) own->scores[i][key] = -INFINITY;
        own->weight[query] = own->weight[query] * factors[i] +
                             r->kernels->exp_sum(own->scores[i], own->scores[i], padded, own->largest[query]);
    }
}

static void attend_block(const run *r, int first, int count, int length) {
    r->kernels->float_tile(&(bq_float_tile){.out = r->own->scores[0],
                                            .out_pitch = KEY_PITCH,
                                            .left = r->queries + first * r->pitch,
                                            .left_pitch = r->pitch,
                                            .right = r->own->keys,
                                            .right_pitch = KEY_PITCH,
                                            .rows = count,
                                            .columns = (int)bq_round_up(length, BQ_LANES),
                                            .depth = r->size,
                                            .fresh = true});
    weigh(r, first, count, length);
    r->kernels->float_tile(&(bq_float_tile){.out = r->own->sums + first * r->padded_size,
                                            .out_pitch = r->padded_size,
                                            .left = r->own->scores[0],
                                            .left_pitch = KEY_PITCH,
                                            .right = r->own->values,
                                            .right_pitch = r->padded_size,
                                            .rows = count,
                                            .columns = r->padded_size,
                                            .depth = length});
}

// For `count` queries, from the span's token `first` on.
static void attend_run(const attention *job, const bq_batch_span *span, int head, int first, int count,
                       workspace *own) {
    const bq_attention_spec *a = job->spec;
    const bq_rows rows = job->engine->projected;
    const float *keys =
        bq_row(rows, span->first_row) + bq_query_width(a) + head / (a->heads / a->kv_heads) * a->head_size;
    const run r = {.kernels = bq_kernels_of(job->engine),
                   .queries = bq_row(rows, span->first_row + first) + head * a->head_size,
                   .keys = keys,
                   .values = keys + bq_kv_width(a),
                   .pitch = rows.pitch,
                   .size = a->head_size,
                   .padded_size = (int)bq_round_up(a->head_size, BQ_LANES),
                   .own = own};
    memset(own->sums, 0, sizeof(float) * count * r.padded_size);
    for (int query = 0; query < count; query++) own->largest[query] = -INFINITY, own->weight[query] = 0;
    // The blocks share the prefetching of the next segment.
    const int share = bq_ceil_div(SEGMENT_KEYS, bq_ceil_div(count, BLOCK_QUERIES));
    prefetch_keys(&r, 0, bq_min(SEGMENT_KEYS, span->tokens));
    for (int start = 0; start < span->tokens; start += SEGMENT_KEYS) {
        const int length = bq_min(SEGMENT_KEYS, span->tokens - start);
        const int next_end = bq_min(start + 2 * SEGMENT_KEYS, span->tokens);
        lay_out_segment(&r, start, length);
        for (int query = 0, next = start + length; query < count; query += BLOCK_QUERIES, next += share) {
            const int later = query + BLOCK_QUERIES;
            prefetch_keys(&r, next, bq_min(next + share, next_end));
            for (int i = later; !start && i < bq_min(later + BLOCK_QUERIES, count); i++)
                prefetch_head(&r, r.queries + i * r.pitch);
            attend_block(&r, query, bq_min(BLOCK_QUERIES, count - query), length);
        }
    }
    for (int query = 0; query < count; query++) {
        float *sums = own->sums + query * r.padded_size;
        r.kernels->scale(sums, sums, 1 / own->weight[query], r.padded_size);
        memcpy(bq_row(job->engine->mixed, span->first_row + first + query) + head * r.size, sums,
               r.size * sizeof(float));
    }
}

static int queries_of(const attention *job, const bq_batch_span *span) {
    return job->is_last ? span->wanted : span->tokens;
}

static int items_of(const attention *job, const bq_batch_span *span) {
    return job->spec->heads * bq_ceil_div(queries_of(job, span), RUN_QUERIES);
}

// Items are numbered through all the spans.
static void attend_items(void *context, int begin, int end, int thread) {
    const attention *job = context;
    for (const bq_batch_span *span = job->batch->spans; end > 0; span++) {
        const int items = items_of(job, span), queries = queries_of(job, span);
        for (int item = bq_max(begin, 0); item < bq_min(end, items); item++) {
            const int first = item / job->spec->heads * RUN_QUERIES;
            attend_run(job, span, item % job->spec->heads, first + (job->is_last ? span->first_wanted : 0),
                       bq_min(RUN_QUERIES, queries - first), bq_workspace(job->engine, thread));
        }
        begin -= items, end -= items;
    }
}

void bq_attend_both_ways(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    attention job = {engine, layer, &layer->spec.attention, batch, layer == &engine->layers[batch->layers.end - 1]};
    int items = 0;
    for (int s = 0; s < batch->span_count; s++) items += items_of(&job, &batch->spans[s]);
    if (!batch->resumes) bq_run(engine, BQ_STAGE_ATTENTION, place_rows, &job, batch->row_count);
    bq_run(engine, BQ_STAGE_ATTENTION, attend_items, &job, items);
}
