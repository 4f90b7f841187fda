#include "backends/cpu/segment.h"

#include <math.h>

#include "backends/cpu/pieces.h"

enum { PAGE_PANELS = BQ_PAGE_TOKENS / BQ_PANEL_ROWS };
enum { SCORE_PITCH = sizeof((bq_segment_buffers *)0)->scores[0] / sizeof(float) };

typedef struct {
    const bq_kernel_table *kernels;
    bq_segment_buffers *buffers;
    bool q8;
    int head_size, queries;
    size_t key_bytes;
} segment;

static size_t query_bytes(int head_size) { return head_size / BQ_Q8_GROUP * bq_tile_group_bytes(BQ_Q8_GROUP, 1); }

void bq_segment_set_query(const bq_engine *engine, bq_segment_buffers *buffers, int index, int count,
                          const float *query, int size) {
    const bq_matrix keys = {.columns = size,
                            .format = engine->capacity.kv_type == BQ_KV_Q8 ? BQ_Q8_FORMAT : (bq_format){0}};
    bq_write_form(engine, &keys, (uint8_t *)buffers->queries, (bq_form_part){index, count, {0, size}, query}, NULL);
}

// Each of these two takes panels of q8 keys, to the scores from `column` on.
static void score_tiles(const segment *s, const uint8_t *keys, int column, int panels) {
    const int tiles = bq_ceil_div(s->queries, BQ_TILE_TOKENS);
    bq_int_tile tile = {.out = s->buffers->scores[0] + column,
                        .out_pitch = SCORE_PITCH,
                        .weights = keys,
                        .panels = panels,
                        .panel_pitch = s->key_bytes / PAGE_PANELS,
                        .out_panel_pitch = BQ_PANEL_ROWS,
                        .format = BQ_Q8_FORMAT,
                        .activations = (uint8_t *)s->buffers->queries,
                        .groups = s->head_size / BQ_Q8_GROUP,
                        .ahead_bytes = s->key_bytes / tiles,
                        .prefetch = {.bytes = (int)s->key_bytes * panels, .stops_at_l2 = true},
                        .fresh = true};
    for (int i = 0; i < tiles; i++) {
        tile.tokens = bq_min(BQ_TILE_TOKENS, s->queries - i * BQ_TILE_TOKENS);
        tile.ahead = tiles > 1 ? keys + s->key_bytes + i * tile.ahead_bytes : NULL;
        s->kernels->int_tile(&tile);
        tile.out += BQ_TILE_TOKENS * SCORE_PITCH, tile.activations += BQ_TILE_TOKENS * query_bytes(s->head_size);
    }
}

static void score_long_tiles(const segment *s, const uint8_t *keys, int column, int panels) {
    const size_t panel_bytes = s->key_bytes / PAGE_PANELS;
    const int groups = s->head_size / BQ_Q8_GROUP, most = BQ_LARGEST_BLOCK / BQ_Q8_GROUP;
    for (; panels; panels--, keys += panel_bytes, column += BQ_PANEL_ROWS)
        for (int group = 0; group < groups; group += most)
            s->kernels->long_tile(&(bq_long_tile){.out = s->buffers->scores[0] + column,
                                                  .out_pitch = SCORE_PITCH,
                                                  .weights = keys + group * bq_block_bytes(BQ_Q8_FORMAT),
                                                  .format = BQ_Q8_FORMAT,
                                                  .activations = (uint8_t *)s->buffers->queries +
                                                                 group * bq_long_group_bytes(BQ_Q8_FORMAT),
                                                  .tokens = s->queries,
                                                  .groups = bq_min(most, groups - group),
                                                  .row_groups = groups,
                                                  .ahead = keys + s->key_bytes,
                                                  .ahead_bytes = panel_bytes,
                                                  .fresh = !group});
}

// Scores go to columns [first, first + length) of the buffer, and maybe beyond. The tile's values are prefetched.
static void score_tile(const segment *s, const uint8_t *tile, int first, int length) {
    if (!s->q8) {
        s->kernels->float_tile(&(bq_float_tile){.out = s->buffers->scores[0] + first,
                                                .out_pitch = SCORE_PITCH,
                                                .left = s->buffers->queries,
                                                .left_pitch = s->head_size,
                                                .right = tile,
                                                .right_type = BQ_ELEMENT_F16,
                                                .right_pitch = BQ_PAGE_TOKENS,
                                                .rows = s->queries,
                                                .columns = (int)bq_round_up(length, BQ_LANES),
                                                .depth = s->head_size,
                                                .ahead = tile + s->key_bytes,
                                                .fresh = true});
        return;
    }
    const bool is_long = bq_takes_long_tiles(s->kernels, BQ_Q8_FORMAT, s->queries);
    (is_long ? score_long_tiles : score_tiles)(s, tile, first, bq_ceil_div(length, BQ_PANEL_ROWS));
    memcpy(s->buffers->value_scales + first, tile + s->key_bytes, BQ_PAGE_TOKENS * sizeof(float));
}

// Turns the scores that each query sees into weights, and the rest into zeros, whatever stale cells made them.
static void weigh(const segment *s, const bq_attention_spec *a, const bq_query_block *block, int start, int length,
                  bq_weighted_sum out) {
    int visible[BQ_BLOCK_QUERIES];
    const bool all_see_all =
        bq_visible(a, block, 0) >= start + length && bq_first_visible(a, block, s->queries - 1) <= start;
    for (int query = 0; query < s->queries; query++) {
        visible[query] = length;
        if (all_see_all) continue;
        const int hidden = bq_first_visible(a, block, query) - start,
                  end = bq_min(length, bq_visible(a, block, query) - start);
        visible[query] = end > bq_max(hidden, 0) ? end : 0;
        for (int i = 0; i < bq_min(hidden, end); i++) s->buffers->scores[query][i] = -INFINITY;
    }
    s->kernels->weigh(&(bq_score_rows){.scores = s->buffers->scores[0],
                                       .pitch = SCORE_PITCH,
                                       .count = s->queries,
                                       .length = length,
                                       .visible = visible,
                                       .factors = s->q8 ? s->buffers->value_scales : NULL,
                                       .largest = out.largest,
                                       .sums = out.weight});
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
                       .key_bytes = layer->key_bytes};
    const int end = bq_visible(a, block, block->count - 1), limit = bq_min(end, start + BQ_SEGMENT_TOKENS);
    // Whole pages before the block's window would add only zeros, and leaving them out moves no term to another lane.
    start = bq_max(start, bq_first_visible(a, block, 0) / BQ_PAGE_TOKENS * BQ_PAGE_TOKENS);
    const int length = limit - start;

    for (int first = 0; first < length; first += BQ_PAGE_TOKENS)
        score_tile(&s, bq_kv_tile(engine, layer, block->span, start + first, block->kv_head), first,
                   bq_min(BQ_PAGE_TOKENS, length - first));
    weigh(&s, a, block, start, length, out);
    for (int first = 0; first < length; first += BQ_PAGE_TOKENS) {
        const uint8_t *tile = bq_kv_tile(engine, layer, block->span, start + first, block->kv_head);
        const int later = start + first + BQ_SEGMENT_TOKENS; // whose keys the next segment will want
        const uint8_t *ahead = later < end ? bq_kv_tile(engine, layer, block->span, later, block->kv_head) : NULL;
        // The product prefetches as many bytes as the values have, and q8 keys have more.
        if (ahead && s.q8) prefetch_keys(ahead, BQ_PAGE_TOKENS * s.head_size, s.key_bytes);
        s.kernels->float_tile(
            &(bq_float_tile){.out = out.values,
                             .out_pitch = s.head_size,
                             .left = buffers->scores[0] + first,
                             .left_pitch = SCORE_PITCH,
                             .right = tile + s.key_bytes + (s.q8 ? BQ_PAGE_TOKENS * sizeof(float) : 0),
                             .right_type = s.q8 ? BQ_ELEMENT_I8 : BQ_ELEMENT_F16,
                             .right_pitch = s.head_size,
                             .rows = s.queries,
                             .columns = s.head_size,
                             .depth = bq_min(BQ_PAGE_TOKENS, length - first),
                             .ahead = ahead,
                             .fresh = !first});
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
