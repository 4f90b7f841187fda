// The forward pass: one walk from layer to layer, over a back end's operations.
//
// The MTP head is one more attention layer, whose row at position p joins the token at p to the hidden state at p - 1.
#include "core/handle.h"
#include "model/branches.h"
#include "model/limits.h"
#include "model/spans.h"
#include "model/state.h"

// The MTP head's input row, in `projected`, is the token's half and then the hidden half.
static void embed_halves(bq_engine *engine, const bq_batch *batch) {
    engine->backend->embed(engine, batch,
                           (bq_embedding){&engine->head.embedding, engine->architecture.embedding_scale,
                                          .norm = engine->head.token_norm, .out = engine->projected});
}

static void join_halves(bq_engine *engine, const bq_batch *batch, bq_rows out) {
    const bq_input halves = {.rows = engine->projected, .count = batch->row_count};
    engine->backend->multiply(engine, halves, &engine->head.join, 1, bq_stored(out));
}

// Gives the head its keys and values for the rows that the trunk has finished. They depend on its input alone, so the
// rest of its layer is not run. The embedding goes first, since it reads a hidden row that is then replaced.
static void follow_with_head(bq_engine *engine, const bq_batch *batch) {
    const bq_layer *layer = &engine->layers[engine->architecture.layer_count];
    const bq_input normed = {engine->mixed, batch->row_count, .norm = layer->mixer_norm};
    const bq_rows keys = {engine->projected.values + bq_query_width(&layer->spec.attention), engine->projected.pitch};
    embed_halves(engine, batch);
    engine->backend->keep_hidden(engine, batch, engine->output_norm);
    join_halves(engine, batch, engine->mixed);
    engine->backend->multiply(engine, normed, &layer->mixer_in[BQ_KEY], 2, bq_stored(keys));
    engine->backend->store_keys(engine, batch, layer);
}

static void gather(bq_engine *engine, const bq_batch *batch, bq_rows rows) {
    if (batch->output_count && batch->output_count < batch->row_count) engine->backend->gather(engine, batch, rows);
}

static const float *image_vector(const bq_engine *engine, const bq_span *span, int level, int index) {
    return span->image_vectors + ((size_t)level * span->image_row_count + index) * engine->architecture.width;
}

static void add_images(bq_engine *engine, const bq_batch *batch, int level) {
    const int width = engine->architecture.width;
    for (int s = 0; s < batch->span_count; s++) {
        const bq_span *span = &batch->deep_images[s];
        for (int i = 0; level < span->image_levels && i < span->image_row_count; i++) {
            const bq_rows from = {(float *)image_vector(engine, span, level, i), width};
            const bq_rows to = {bq_row(engine->residual, batch->spans[s].first_row + span->image_rows[i]), width};
            engine->backend->adjust(engine, (bq_input){from, .count = 1}, width, (bq_output){to, 1, .adds = true});
        }
    }
}

static void compute_logits(bq_engine *engine, const bq_batch *batch) {
    const bq_architecture *a = &engine->architecture;
    const bool is_head = batch->layers.first == a->layer_count;
    const bq_input normed = {engine->residual, batch->output_count,
                             .norm = is_head ? engine->head.output_norm : engine->output_norm};
    if (is_head) engine->backend->keep_hidden(engine, batch, normed.norm);
    engine->backend->multiply(
        engine, normed, is_head ? &engine->head.output : &engine->output, 1,
        (bq_output){engine->logits, .scale = a->logit_cap ? a->logit_scale / a->logit_cap : a->logit_scale});
    if (a->logit_cap)
        engine->backend->adjust(engine, (bq_input){engine->logits, batch->output_count, .activation = BQ_TANH},
                                bq_padded_rows(a->vocab_size), (bq_output){engine->logits, .scale = a->logit_cap});
}

static void end_layer(bq_engine *engine, const bq_layer *layer, int rows) {
    bq_end_mixer(engine, layer, rows);
    bq_feed_forward(engine, layer, rows);
}

// Takes `residual` through the batch's layers, and leaves the output rows at its top. Without deep images it reads only
// the batch's counts and layers, so a back end may record it and repeat it.
static void walk(bq_engine *engine, const bq_batch *batch) {
    const bq_layer *last = &engine->layers[batch->layers.end - 1];
    for (int l = batch->layers.first; l < batch->layers.end; l++) {
        if (batch->deep_images && l) add_images(engine, batch, l);
        bq_mix(engine, batch, &engine->layers[l]);
        if (&engine->layers[l] < last) end_layer(engine, &engine->layers[l], batch->row_count);
    }
    // After the last mixer, a row that does not leave has no further effect, unless the head wants its hidden state.
    if (bq_head_follows(engine, batch->layers)) {
        end_layer(engine, last, batch->row_count);
        follow_with_head(engine, batch);
        gather(engine, batch, engine->residual);
    } else if (batch->output_count) {
        gather(engine, batch, engine->residual);
        gather(engine, batch, engine->mixed);
        if (engine->architecture.layer_input_width) gather(engine, batch, engine->layer_inputs);
        bq_end_mixer(engine, last, batch->output_count);
        if (!batch->stops_at_ffn) bq_feed_forward(engine, last, batch->output_count);
    }
    if (batch->gives_logits && batch->output_count) compute_logits(engine, batch);
}

static bool give_logits(bq_engine *engine, const bq_batch *batch, bq_logits *logits) {
    *logits = (bq_logits){engine->host_logits, batch->output_count, (int32_t)engine->logits.pitch};
    engine->backend->copy(engine, logits->values, engine->logits.values, sizeof(float) * logits->rows * logits->pitch);
    return engine->backend->finish(engine);
}

// ---- The trunk ----

static void route_hidden_rows(const bq_engine *engine, const bq_span *span, bq_batch_row *rows) {
    bq_batch_row *last_certain = rows + span->token_count - span->draft_rows - 1;
    rows->hidden_in = bq_state_hidden(engine, span->state, 0);
    for (int drafts = 0; drafts <= span->draft_rows; drafts++)
        last_certain[drafts].hidden_out = bq_state_hidden(engine, span->state, drafts);
}

static void enter_rows(bq_engine *engine, const bq_batch *batch, const bq_span *spans) {
    const bq_architecture *a = &engine->architecture;
    const size_t width = a->width, bytes = width * sizeof(float);
    const float *positions = engine->positions ? engine->positions + a->first_position * width : NULL;
    if (a->layer_input_width) bq_embed_for_layers(engine, batch);
    if (!batch->layers.first && a->vocab_size)
        engine->backend->embed(engine, batch,
                               (bq_embedding){&engine->embedding, a->embedding_scale, positions, engine->types,
                                              engine->embedding_norm, engine->residual});
    for (int s = 0, row = 0; s < batch->span_count; row += spans[s++].token_count) {
        const bq_span *span = &spans[s];
        for (int t = 0; span->vectors && t < span->token_count; t++)
            engine->backend->copy(engine, bq_row(engine->residual, row + t), span->vectors + t * width, bytes);
        for (int i = 0; !batch->layers.first && i < span->image_row_count; i++)
            engine->backend->copy(engine, bq_row(engine->residual, row + span->image_rows[i]),
                                  image_vector(engine, span, 0, i), bytes);
    }
}

// Whether every layer that shares KV has the one that writes it in the same range.
static bool has_shared_kv(const bq_engine *engine, bq_layers layers) {
    for (const bq_layer *first = &engine->layers[layers.first], *layer = first; layer < &engine->layers[layers.end];
         layer++)
        if (layer->spec.mixer == BQ_ATTENTION && layer->spec.attention.shares_kv &&
            layer->kv_at < (layer->ring_pages ? first->state_at : first->page_at))
            return bq_fail("layer %d reads the KV of one before layer %d", (int)(layer - engine->layers), layers.first);
    return true;
}

typedef enum { LOGITS, VECTORS, FFN_INPUTS } outcome;

static bool run_trunk(bq_engine *engine, bq_batch *batch, const bq_span *spans, int count, bq_layers layers,
                      outcome gives) {
    const bool gives_logits = gives == LOGITS;
    const int layer_count = engine->architecture.layer_count;
    if (!bq_check_layers(layers, layer_count) || !has_shared_kv(engine, layers) ||
        !bq_check_spans(engine, spans, count, layers, gives_logits))
        return false;
    if (gives_logits && !(engine->architecture.vocab_size && bq_has_output_norm(engine)))
        return bq_fail("this model gives no logits");
    if (gives_logits && layers.end < layer_count)
        return bq_fail("logits come after layer %d, not %d", layer_count - 1, layers.end - 1);
    for (int s = 0; s < count; s++)
        if (!bq_state_reaches(engine, spans[s].state, spans[s].position, layers)) return false;

    *batch = bq_describe_spans(engine, spans, count, layers);
    batch->gives_logits = gives_logits, batch->stops_at_ffn = gives == FFN_INPUTS;
    for (int s = 0; bq_head_follows(engine, layers) && s < count; s++)
        route_hidden_rows(engine, &spans[s], batch->rows + batch->spans[s].first_row);
    if (!engine->backend->begin(engine, batch)) return false;
    for (int s = 0; s < count; s++) bq_state_enter(engine, &spans[s], layers);
    enter_rows(engine, batch, spans);
    engine->backend->run(engine, batch, walk);
    return true;
}

bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers, bq_logits *logits) {
    bq_batch batch;
    return run_trunk(engine, &batch, spans, span_count, layers, LOGITS) && give_logits(engine, &batch, logits);
}

static bool can_norm(const bq_engine *engine) {
    if (!bq_has_output_norm(engine)) return bq_fail("this model has no output norm");
    return engine->backend->adjust || bq_fail("a GPU gives no vectors through the output norm");
}

static bool give_vectors(bq_engine *engine, const bq_batch *batch, bool normed, float *vectors) {
    const size_t width = engine->architecture.width;
    if (normed)
        engine->backend->adjust(engine, (bq_input){engine->residual, batch->output_count, .norm = engine->output_norm},
                                (int)width, bq_stored(engine->residual));
    for (int row = 0; row < batch->output_count; row++)
        engine->backend->copy(engine, vectors + row * width, bq_row(engine->residual, row), width * sizeof(float));
    return engine->backend->finish(engine);
}

bool bq_engine_step_to_vectors(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                               bool normed, float *vectors) {
    bq_batch batch;
    if ((normed && !can_norm(engine)) || !run_trunk(engine, &batch, spans, span_count, layers, VECTORS)) return false;
    if (engine->both_ways && span_count == 1 && layers.end == layers.first + 1 && !batch.output_count) {
        engine->unfinished = batch;
        engine->unfinished.deep_images = NULL, batch.spans->first_wanted = 0;
    }
    return give_vectors(engine, &batch, normed, vectors);
}

// The last layer's FFN stays in its step, which the MTP head may follow.
static bool can_run_ffn_apart(const bq_engine *engine, int layer) {
    if (!engine->sealed) return bq_fail("the engine is not sealed");
    if (engine->capacity.gpu || engine->architecture.layer_input_width)
        return bq_fail("this engine runs no FFN apart from its mixer");
    return (layer >= 0 && layer < engine->architecture.layer_count - 1) ||
           bq_fail("the FFN of layer %d cannot run apart from its mixer", layer);
}

bool bq_engine_step_to_ffn(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                           float *vectors) {
    bq_batch batch;
    return bq_check_layers(layers, engine->architecture.layer_count) && can_run_ffn_apart(engine, layers.end - 1) &&
           run_trunk(engine, &batch, spans, span_count, layers, FFN_INPUTS) &&
           give_vectors(engine, &batch, false, vectors);
}

bool bq_engine_run_ffn(bq_engine *engine, int32_t layer, float *vectors, int32_t count) {
    const size_t width = engine->architecture.width;
    if (!can_run_ffn_apart(engine, layer)) return false;
    if (count < 1 || count > engine->capacity.max_rows)
        return bq_fail("an FFN takes 1 to %d rows, not %d", engine->capacity.max_rows, count);
    engine->unfinished = (bq_batch){0};
    if (!engine->backend->begin(engine, &(bq_batch){0})) return false;
    for (int row = 0; row < count; row++)
        engine->backend->copy(engine, bq_row(engine->residual, row), vectors + row * width, width * sizeof(float));
    bq_feed_forward(engine, &engine->layers[layer], count);
    return give_vectors(engine, &(bq_batch){.output_count = count}, false, vectors);
}

// The rows go to the top of the buffers, where only rows that have left already are overwritten.
bool bq_engine_next_vectors(bq_engine *engine, int32_t count, bool normed, float *vectors) {
    const bq_batch_span *span = engine->unfinished.spans;
    const int left = span ? span->tokens - span->first_wanted - span->wanted : 0;
    if (count < 1 || count > left) return bq_fail("%d rows are asked for, and %d are unfinished", count, left);
    if (normed && !can_norm(engine)) return false;
    bq_batch batch = bq_describe_next(engine, count);
    if (!engine->backend->begin(engine, &batch)) return false;
    engine->backend->run(engine, &batch, walk);
    return give_vectors(engine, &batch, normed, vectors);
}

// ---- The MTP head ----

static bool can_draft(const bq_engine *engine, const bq_span *span, bool chained) {
    if (span->token_count != 1 || span->logit_rows != 1 || !span->position || span->vectors || span->image_row_count)
        return bq_fail("the MTP head takes one token per span, after at least one other, and gives its logits");
    return bq_state_can_draft(engine, span->state) &&
           (chained || bq_state_reaches(engine, span->state, span->position, bq_trunk(engine)));
}

bool bq_engine_draft(bq_engine *engine, const bq_span *spans, int32_t span_count, bool chained, bq_logits *logits) {
    const bq_layers head = {engine->architecture.layer_count, engine->architecture.layer_count + 1};
    if (!engine->architecture.draft_head) return bq_fail("this model has no MTP head");
    if (!bq_check_spans(engine, spans, span_count, head, true)) return false;
    bq_batch batch = bq_describe_spans(engine, spans, span_count, head);
    batch.gives_logits = true;
    for (int s = 0; s < span_count; s++) {
        const bq_span *span = &spans[s];
        if (!can_draft(engine, span, chained)) return false;
        float *own = batch.rows[s].hidden_out = bq_state_chained_hidden(engine, span->state);
        batch.rows[s].hidden_in =
            chained ? own : bq_state_hidden(engine, span->state, bq_state_replays(engine, span, bq_trunk(engine)));
    }
    if (!engine->backend->begin(engine, &batch)) return false;
    embed_halves(engine, &batch);
    join_halves(engine, &batch, engine->residual);
    engine->backend->run(engine, &batch, walk);
    return give_logits(engine, &batch, logits);
}
