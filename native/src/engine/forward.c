#include "engine/forward.h"

#include "core/handle.h"
#include "core/numbers.h"
#include "engine/attention.h"
#include "engine/delta_net.h"
#include "engine/product.h"

// The step's buffers, one row per token.
typedef struct {
    bq_engine *engine;
    bq_batch batch;
    bq_rows residual, projected, mixed;
    int rows; // the batch's, until only those that want logits are left
} step;

static int mixed_width(const bq_architecture *a) { return bq_max(bq_attention_width(a), bq_delta_width(a)); }
static int widest_input(const bq_architecture *a) { return bq_max(bq_max(a->width, a->ffn_width), mixed_width(a)); }

static int projected_width(const bq_architecture *a) {
    int attention = bq_query_width(a) + 2 * bq_kv_width(a);
    int delta_net = bq_conv_channels(a) + bq_delta_width(a) + 2 * bq_padded_rows(a->delta_value_heads);
    return bq_max(bq_max(attention, delta_net), 2 * a->ffn_width);
}

// An odd number of cache lines, so that a column of many rows does not fall into a few cache sets.
static size_t pitch_for(int width) { return bq_padded_rows(width) + BQ_LANES; }

size_t bq_step_scratch_bytes(const bq_architecture *a, const bq_capacity *capacity) {
    const size_t rows = capacity->max_rows, alignment_slack = 64 * BQ_CACHE_LINE;
    size_t floats = rows * (pitch_for(a->width) + pitch_for(projected_width(a)) + pitch_for(mixed_width(a))) +
                    capacity->max_logit_rows * pitch_for(a->vocab_size);
    return floats * sizeof(float) + rows * (sizeof(int) + sizeof(bq_place)) + bq_attention_scratch_bytes(a, rows) +
           bq_product_scratch_bytes(rows, a->width, BQ_MAX_SHARED_INPUTS) +
           bq_product_scratch_bytes(rows, widest_input(a), 1) + alignment_slack;
}

size_t bq_step_workspace_bytes(const bq_architecture *a, const bq_capacity *capacity) {
    size_t bytes = bq_product_workspace_bytes(capacity->max_rows, widest_input(a));
    if (bytes < bq_attention_workspace_bytes()) bytes = bq_attention_workspace_bytes();
    if (bytes < bq_delta_workspace_bytes(capacity->max_rows)) bytes = bq_delta_workspace_bytes(capacity->max_rows);
    return bq_round_up(bytes, 4096);
}

void bq_run(bq_engine *engine, bq_stage stage, bq_task *task, void *context, int items) {
    if (!items) return;
    double start = bq_seconds();
    bq_pool_run(engine->pool, task, context, items);
    engine->stage_seconds[stage] += bq_seconds() - start;
}

static bool check_span(const bq_engine *engine, const bq_span *span) {
    const int64_t end = (int64_t)span->position + span->token_count;
    if (span->token_count < 1 || span->position < 0 || end > INT32_MAX / 2)
        return bq_fail("a span of %d tokens at position %d is out of range", span->token_count, span->position);
    if (span->logit_rows < 0 || span->logit_rows > span->token_count)
        return bq_fail("a span of %d tokens cannot give %d rows of logits", span->token_count, span->logit_rows);
    if (end > (int64_t)span->page_count * BQ_PAGE_TOKENS)
        return bq_fail("%d pages cannot hold %lld tokens", span->page_count, (long long)end);
    for (int i = 0; i < bq_ceil_div((int)end, BQ_PAGE_TOKENS); i++)
        if (span->pages[i] < 0 || span->pages[i] >= engine->capacity.pages)
            return bq_fail("page %d is outside the pool of %d", span->pages[i], engine->capacity.pages);
    if (engine->sizes.state_bytes && (span->state < 0 || span->state >= engine->capacity.states))
        return bq_fail("state %d is outside the pool of %d", span->state, engine->capacity.states);
    for (int i = 0; i < span->token_count; i++)
        if (span->tokens[i] < 0 || span->tokens[i] >= engine->architecture.vocab_size)
            return bq_fail("token %d is outside the vocabulary of %d", span->tokens[i],
                           engine->architecture.vocab_size);
    return true;
}

static bool count_rows(const bq_engine *engine, const bq_span *spans, int count, int *rows, int *logit_rows) {
    if (!engine->sealed) return bq_fail("the engine is not sealed");
    if (count < 1) return bq_fail("a step needs at least one span");
    *rows = *logit_rows = 0;
    for (int s = 0; s < count; s++) {
        if (!check_span(engine, &spans[s])) return false;
        if ((*rows += spans[s].token_count) > engine->capacity.max_rows)
            return bq_fail("a step takes at most %d rows", engine->capacity.max_rows);
        if ((*logit_rows += spans[s].logit_rows) > engine->capacity.max_logit_rows)
            return bq_fail("a step gives at most %d rows of logits", engine->capacity.max_logit_rows);
        for (int other = 0; other < s && engine->sizes.state_bytes; other++)
            if (spans[other].state == spans[s].state) return bq_fail("two spans share state %d", spans[s].state);
    }
    return true;
}

static bool take_rows(bq_engine *engine, bq_rows *rows, int count, int width) {
    rows->pitch = pitch_for(width);
    return (rows->values = bq_arena_take(&engine->scratch, count * rows->pitch * sizeof(float)));
}

static bool lay_out_batch(step *s, const bq_span *spans, int span_count) {
    bq_engine *engine = s->engine;
    int *first_rows = bq_arena_take(&engine->scratch, span_count * sizeof *first_rows);
    bq_place *places = bq_arena_take(&engine->scratch, s->rows * sizeof *places);
    if (!first_rows || !places) return false;
    for (int i = 0, row = 0; i < span_count; i++) {
        first_rows[i] = row;
        for (int t = 0; t < spans[i].token_count; t++) places[row++] = (bq_place){&spans[i], spans[i].position + t};
        if (spans[i].position == 0 && engine->sizes.state_bytes)
            memset(engine->states.base + spans[i].state * engine->sizes.state_bytes, 0, engine->sizes.state_bytes);
    }
    s->batch = (bq_batch){spans, span_count, first_rows, places, s->rows};
    return true;
}

static void embed_rows(void *context, int begin, int end, int thread) {
    (void)thread;
    const step *s = context;
    const bq_engine *engine = s->engine;
    const bq_matrix *table = &engine->embedding;
    for (int row = begin; row < end; row++) {
        const bq_place place = s->batch.places[row];
        float *x = bq_row(s->residual, row);
        bq_matrix_row(table, place.span->tokens[place.position - place.span->position], x);
        if (!table->signs) continue;
        engine->kernels->hadamard(x, engine->architecture.hadamard_block, table->columns);
        engine->kernels->multiply(x, x, table->signs, table->columns);
    }
}

// Once the last mixer has stored its keys or state, only rows that want logits have any further effect.
static void keep_logit_rows(step *s) {
    s->rows = 0;
    for (int i = 0; i < s->batch.span_count; i++) {
        const int end = s->batch.first_rows[i] + s->batch.spans[i].token_count;
        for (int row = end - s->batch.spans[i].logit_rows; row < end; row++, s->rows++) {
            memmove(bq_row(s->residual, s->rows), bq_row(s->residual, row), s->residual.pitch * sizeof(float));
            memmove(bq_row(s->mixed, s->rows), bq_row(s->mixed, row), s->mixed.pitch * sizeof(float));
        }
    }
}

static bool mix(step *s, const bq_layer *layer, const bq_attention_plan *plan) {
    bq_input normed = {s->residual, s->rows, .norm = layer->mixer_norm};
    int inputs = layer->recurrent ? BQ_DELTA_INPUTS : BQ_ATTENTION_INPUTS;
    if (!bq_product(s->engine, normed, layer->mixer_in, inputs, s->projected, false)) return false;
    if (layer->recurrent)
        bq_delta_net(s->engine, layer, &s->batch, s->projected, s->mixed);
    else
        bq_attend(s->engine, layer, plan, s->projected, s->mixed);
    return true;
}

static bool finish_layer(step *s, const bq_layer *layer) {
    bq_engine *engine = s->engine;
    bq_input mixed = {.rows = s->mixed, .count = s->rows}, normed = {s->residual, s->rows, .norm = layer->ffn_norm};
    bq_rows ups = {s->projected.values + engine->architecture.ffn_width, s->projected.pitch};
    bq_input gated = {ups, s->rows, .gates = s->projected.values};
    return bq_product(engine, mixed, &layer->mixer_out, 1, s->residual, true) &&
           bq_product(engine, normed, layer->ffn_in, BQ_FFN_INPUTS, s->projected, false) &&
           bq_product(engine, gated, &layer->ffn_out, 1, s->residual, true);
}

static bool run_layers(step *s, bq_rows logits) {
    bq_engine *engine = s->engine;
    const bq_attention_plan *plan = bq_attention_prepare(engine, &s->batch);
    if (!plan) return false;
    bq_run(engine, BQ_STAGE_INPUTS, embed_rows, s, s->rows);
    for (int l = 0; l < engine->architecture.layers; l++) {
        if (!mix(s, &engine->layers[l], plan)) return false;
        if (l == engine->architecture.layers - 1) keep_logit_rows(s);
        if (!s->rows) return true;
        if (!finish_layer(s, &engine->layers[l])) return false;
    }
    bq_input normed = {s->residual, s->rows, .norm = engine->output_norm};
    return bq_product(engine, normed, &engine->output, 1, logits, false);
}

bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_logits *logits) {
    const bq_architecture *a = &engine->architecture;
    step s = {.engine = engine};
    int logit_rows = 0;
    if (!count_rows(engine, spans, span_count, &s.rows, &logit_rows)) return false;
    if (!take_rows(engine, &s.residual, s.rows, a->width)) return false;
    bq_rows out = {0};
    bool done = take_rows(engine, &s.projected, s.rows, projected_width(a)) &&
                take_rows(engine, &s.mixed, s.rows, mixed_width(a)) &&
                take_rows(engine, &out, logit_rows, a->vocab_size) && lay_out_batch(&s, spans, span_count) &&
                run_layers(&s, out);
    *logits = (bq_logits){out.values, logit_rows, (int32_t)out.pitch};
    return bq_arena_release(&engine->scratch, s.residual.values) && done;
}
