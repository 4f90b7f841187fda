#include "backends/cpu/segment.h"

#include <math.h>

// With more queries than one register tile holds, widening a KV tile once beats widening it in every register tile.
enum { WIDEN_ABOVE_QUERIES = 12 };
enum { SCORE_PITCH = sizeof((bq_segment_buffers *)0)->scores[0] / sizeof(float) };

typedef struct {
    const bq_kernel_table *kernels;
    bq_segment_buffers *buffers;
    bool q8;
    int head_size, queries;
    size_t key_bytes;
    bq_prefetch to_values; // from the keys of their tile
} segment;

static size_t query_bytes(int head_size) { return head_size / BQ_Q8_GROUP * bq_tile_group_bytes(BQ_Q8_GROUP, 1); }

void bq_segment_set_query(const bq_engine *engine, bq_segment_buffers *buffers, int index, int count,
                          const float *query, int size) {
    const int first = index - index % BQ_TILE_TOKENS;
    if (engine->capacity.kv_type == BQ_KV_F16)
        memcpy(buffers->queries + index * size, query, size * sizeof *query);
    else if (bq_takes_long_tiles(bq_kernels_of(engine), BQ_Q8_FORMAT, count))
        bq_kernels_of(engine)->quantize_long((uint8_t *)buffers->queries, index, query, size, BQ_Q8_FORMAT);
    else
        bq_kernels_of(engine)->quantize((uint8_t *)buffers->queries + first * query_bytes(size), index - first,
                                        bq_min(BQ_TILE_TOKENS, count - first), query, size, BQ_Q8_GROUP, BQ_Q8_OFFSET);
}

static void multiply_by_tile(const segment *s, bq_float_tile product) {
    if (s->queries > WIDEN_ABOVE_QUERIES) {
        s->kernels->widen(s->buffers->widened, product.right, product.right_type, product.depth * product.right_pitch);
        product.right = s->buffers->widened, product.right_type = BQ_ELEMENT_F32, product.ahead = NULL;
    }
    s->kernels->float_tile(&product);
}

// Each of these two takes one panel of q8 keys, to the scores from `column` on.
static void score_tiles(const segment *s, const uint8_t *keys, int column) {
    for (int query = 0; query < s->queries; query += BQ_TILE_TOKENS)
        s->kernels->int_tile(
            &(bq_int_tile){.out = s->buffers->scores[query] + column,
                           .out_pitch = SCORE_PITCH,
                           .weights = keys,
                           .format = BQ_Q8_FORMAT,
                           .activations = (uint8_t *)s->buffers->queries + query * query_bytes(s->head_size),
                           .tokens = bq_min(BQ_TILE_TOKENS, s->queries - query),
                           .groups = s->head_size / BQ_Q8_GROUP,
                           .ahead = query ? keys : NULL,
                           .prefetch = s->to_values});
}

static void score_long_tile(const segment *s, const uint8_t *keys, int column) {
    const size_t panel_bytes = s->key_bytes * BQ_PANEL_ROWS / BQ_PAGE_TOKENS;
    const int groups = s->head_size / BQ_Q8_GROUP, most = BQ_LARGEST_BLOCK / BQ_Q8_GROUP;
    for (int group = 0; group < groups; group += most)
        s->kernels->long_tile(
            &(bq_long_tile){.out = s->buffers->scores[0] + column,
                            .out_pitch = SCORE_PITCH,
                            .weights = keys + group * bq_block_bytes(BQ_Q8_FORMAT),
                            .format = BQ_Q8_FORMAT,
                            .activations = (uint8_t *)s->buffers->queries + group * bq_long_group_bytes(BQ_Q8_FORMAT),
                            .tokens = s->queries,
                            .groups = bq_min(most, groups - group),
                            .row_groups = groups,
                            .ahead = keys + s->key_bytes,
                            .ahead_bytes = panel_bytes});
}

// Scores go to columns [first, first + length) of the buffer, and maybe beyond. The tile's values are prefetched.
static void score_tile(const segment *s, const uint8_t *tile, int first, int length) {
    if (!s->q8) {
        multiply_by_tile(s, (bq_float_tile){.out = s->buffers->scores[0] + first,
                                            .out_pitch = SCORE_PITCH,
                                            .left = s->buffers->queries,
                                            .left_pitch = s->head_size,
                                            .right = tile,
                                            .right_type = BQ_ELEMENT_F16,
                                            .right_pitch = BQ_PAGE_TOKENS,
                                            .rows = s->queries,
                                            .columns = (int)bq_round_up(length, BQ_LANES),
                                            .depth = s->head_size,
                                            .ahead = tile + s->key_bytes});
        return;
    }
    const bool is_long = bq_takes_long_tiles(s->kernels, BQ_Q8_FORMAT, s->queries);
    for (int row = 0; row < length; row += BQ_PANEL_ROWS)
        (is_long ? score_long_tile : score_tiles)(s, tile + s->key_bytes * row / BQ_PAGE_TOKENS, first + row);
    memcpy(s->buffers->value_scales + first, tile + s->key_bytes, BQ_PAGE_TOKENS * sizeof(float));
}

// Turns one query's scores from `hidden` up to `visible` into weights, and the rest into zeros, whatever stale cells
// made them.
static void weigh(const segment *s, int query, int hidden, int visible, int length, bq_weighted_sum out) {
    float *scores = s->buffers->scores[query];
    if (hidden >= visible) hidden = visible = 0;
    for (int i = 0; i < hidden; i++) scores[i] = -INFINITY;
    out.largest[query] = s->kernels->max(scores, visible);
    out.weight[query] = s->kernels->exp_sum(scores, scores, visible, out.largest[query]);
    if (s->q8) s->kernels->multiply(scores, scores, s->buffers->value_scales, (int)bq_round_up(visible, BQ_LANES));
    if (visible < length) memset(scores + visible, 0, (length - visible) * sizeof *scores);
}

static void prefetch_keys(const uint8_t *tile, size_t from_byte, size_t key_bytes) {
    for (size_t at = from_byte; at < key_bytes; at += BQ_CACHE_LINE) __builtin_prefetch(tile + at, 0, 2);
}

void bq_segment_prefetch(const bq_engine *engine, const bq_layer *layer, const bq_query_block *block, int start) {
    const int limit = bq_min(start + BQ_SEGMENT_TOKENS, bq_visible(&layer->spec.attention, block, block->count - 1));
    for (; start < limit; start += BQ_PAGE_TOKENS)
        prefetch_keys(bq_kv_tile(engine, layer, block->span, start, block->kv_head), 0, layer->key_bytes);
}

void bq_segment_attend(const bq_engine *engine, const bq_layer *layer, const bq_query_block *block, int start,
                       bq_segment_buffers *buffers, bq_weighted_sum out) {
    const bq_attention_spec *a = &layer->spec.attention;
    const segment s = {.kernels = bq_kernels_of(engine),
                       .buffers = buffers,
                       .q8 = engine->capacity.kv_type == BQ_KV_Q8,
                       .head_size = a->head_size,
                       .queries = block->count,
                       .key_bytes = layer->key_bytes,
                       .to_values = {.bytes = (int)layer->key_bytes, .stops_at_l2 = true}};
    const int end = bq_visible(a, block, block->count - 1), limit = bq_min(end, start + BQ_SEGMENT_TOKENS);
    // Whole pages before the block's window would add only zeros, and leaving them out moves no term to another lane.
    start = bq_max(start, bq_first_visible(a, block, 0) / BQ_PAGE_TOKENS * BQ_PAGE_TOKENS);
    const int length = limit - start;

    for (int query = 0; query < s.queries; query++)
        memset(buffers->scores[query], 0, bq_round_up(length, BQ_PANEL_ROWS) * sizeof(float));
    for (int first = 0; first < length; first += BQ_PAGE_TOKENS)
        score_tile(&s, bq_kv_tile(engine, layer, block->span, start + first, block->kv_head), first,
                   bq_min(BQ_PAGE_TOKENS, length - first));
    for (int query = 0; query < s.queries; query++)
        weigh(&s, query, bq_max(0, bq_first_visible(a, block, query) - start),
              bq_min(length, bq_visible(a, block, query) - start), length, out);

    memset(out.values, 0, sizeof(float) * s.queries * s.head_size);
    for (int first = 0; first < length; first += BQ_PAGE_TOKENS) {
        const uint8_t *tile = bq_kv_tile(engine, layer, block->span, start + first, block->kv_head);
        const int later = start + first + BQ_SEGMENT_TOKENS; // whose keys the next segment will want
        const uint8_t *ahead = later < end ? bq_kv_tile(engine, layer, block->span, later, block->kv_head) : NULL;
        // The product prefetches as many bytes as the values have, and q8 keys have more.
        if (ahead && s.q8) prefetch_keys(ahead, BQ_PAGE_TOKENS * s.head_size, s.key_bytes);
        multiply_by_tile(&s, (bq_float_tile){.out = out.values,
                                             .out_pitch = s.head_size,
                                             .left = buffers->scores[0] + first,
                                             .left_pitch = SCORE_PITCH,
                                             .right = tile + s.key_bytes + (s.q8 ? BQ_PAGE_TOKENS * sizeof(float) : 0),
                                             .right_type = s.q8 ? BQ_ELEMENT_I8 : BQ_ELEMENT_F16,
                                             .right_pitch = s.head_size,
                                             .rows = s.queries,
                                             .columns = s.head_size,
                                             .depth = bq_min(BQ_PAGE_TOKENS, length - first),
                                             .ahead = ahead});
    }
}

void bq_segment_merge(const bq_engine *engine, bq_weighted_sum total, bq_weighted_sum later, int count, int size) {
    float factors[BQ_BLOCK_QUERIES][2] = {0};
    for (int query = 0; query < count; query++) {
        float largest = later.largest[query] > total.largest[query] ? later.largest[query] : total.largest[query];
        if (largest == -INFINITY) continue; // both lie before the query's window
        factors[query][0] = total.largest[query] - largest;
        factors[query][1] = later.largest[query] - largest;
        total.largest[query] = largest;
    }
    // A segment that the query does not see gets the factors 1 and 0 exactly, and so changes nothing.
    bq_kernels_of(engine)->exp_sum((float *)factors, (float *)factors, 2 * count, 0);
    for (int query = 0; query < count; query++) {
        total.weight[query] = total.weight[query] * factors[query][0] + later.weight[query] * factors[query][1];
        bq_kernels_of(engine)->blend(total.values + query * size, factors[query][0], later.values + query * size,
                                     factors[query][1], size);
    }
}
