// Attention of a block of queries over one segment of the KV pool.
//
// Segments sit at fixed positions, and a query's results for them are merged in ascending order. So its output is the
// same whether one thread walks them all or many take one each, and whatever other queries share its block.
#pragma once

#include "backends/cpu/cpu.h"
#include "model/kv.h"

enum { BQ_BLOCK_QUERIES = 4 * BQ_TILE_TOKENS };

// Queries of one span that read the same KV head. They are numbered token by token, and within that head by head.
typedef struct {
    const bq_batch_span *span;
    int kv_head;
    int first, count;
} bq_query_block;

// Softmax-weighted values, not yet divided by the sum of weights. Weights are relative to the largest score.
typedef struct {
    float *largest, *weight; // [BQ_BLOCK_QUERIES]
    float *values;           // [count][head size]
} bq_weighted_sum;

// One thread's buffers.
typedef struct {
    // As activation tiles for q8 keys; as [count][head size] floats for f16 keys.
    _Alignas(BQ_CACHE_LINE) float queries[BQ_BLOCK_QUERIES * BQ_MAX_HEAD_SIZE];
    float scores[BQ_BLOCK_QUERIES][BQ_SEGMENT_TOKENS + BQ_LANES]; // padded, or the rows would share cache sets
    float value_scales[BQ_SEGMENT_TOKENS];
} bq_segment_buffers;

// Where the positions that query `index` of the block sees end, and where they begin.
static inline int bq_visible(const bq_attention_spec *a, const bq_query_block *block, int index) {
    return block->span->position + (block->first + index) / (a->heads / a->kv_heads) + 1;
}

static inline int bq_first_visible(const bq_attention_spec *a, const bq_query_block *block, int index) {
    return bq_window_start(a, bq_visible(a, block, index) - 1);
}

void bq_segment_set_query(const bq_engine *engine, bq_segment_buffers *buffers, int index, int count,
                          const float *query, int size);

// For a segment whose keys no earlier one has prefetched.
void bq_segment_prefetch(const bq_engine *engine, const bq_layer *layer, const bq_query_block *block, int start);

// Covers the positions from `start` on. A query that sees none of them gets a weight of zero.
void bq_segment_attend(const bq_engine *engine, const bq_layer *layer, const bq_query_block *block, int start,
                       bq_segment_buffers *buffers, bq_weighted_sum out);

// Adds a later segment's result to `total`.
void bq_segment_merge(const bq_engine *engine, bq_weighted_sum total, bq_weighted_sum later, int count, int size);
