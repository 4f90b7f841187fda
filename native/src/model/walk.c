// The forward pass: one walk from layer to layer, over a back end's operations.
//
// The MTP head is one more attention layer, whose row at position p joins the token at p to the hidden state at p - 1.
#include "core/handle.h"
#include "model/limits.h"
#include "model/spans.h"
#include "model/state.h"

static bq_output stored(bq_rows rows) { return (bq_output){rows, .scale = 1}; }

static void mix(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    static const int inputs[] = {[BQ_ATTENTION] = BQ_ATTENTION_INPUTS, [BQ_DELTA_NET] = BQ_DELTA_INPUTS};
    const bq_input normed = {engine->residual, batch->row_count, .norm = layer->mixer_norm};
    engine->backend->multiply(engine, normed, layer->mixer_in, inputs[layer->spec.mixer], stored(engine->projected));
    engine->backend->mix[layer->spec.mixer](engine, batch, layer);
}

// Adds the mixer's result to the residual stream, and then the FFN's.
static void feed_forward(bq_engine *engine, const bq_layer *layer, int rows) {
    const bq_backend *backend = engine->backend;
    const bq_output added = {engine->residual, layer->spec.residual_scale, .adds = true};
    const bq_input mixed = {.rows = engine->mixed, .count = rows};
    const bq_input normed = {engine->residual, rows, .norm = layer->ffn_norm};
    const bq_rows ups = {engine->projected.values + layer->spec.ffn.width, engine->projected.pitch};
    const bq_input gated = {ups, rows, .gates = engine->projected.values, .activation = layer->spec.ffn.activation};
    backend->multiply(engine, mixed, &layer->mixer_out, 1, added);
    backend->multiply(engine, normed, layer->ffn_in, BQ_FFN_INPUTS, stored(engine->projected));
    backend->multiply(engine, gated, &layer->ffn_out, 1, added);
}

// The MTP head's input row, in `projected`, is the token's half and then the hidden half.
static void embed_halves(bq_engine *engine, const bq_batch *batch) {
    engine->backend->embed(engine, batch,
                           (bq_embedding){&engine->head.embedding, engine->head.token_norm, engine->projected});
}

static void join_halves(bq_engine *engine, const bq_batch *batch, bq_rows out) {
    const bq_input halves = {.rows = engine->projected, .count = batch->row_count};
    engine->backend->multiply(engine, halves, &engine->head.join, 1, stored(out));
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
    engine->backend->multiply(engine, normed, &layer->mixer_in[BQ_KEY], 2, stored(keys));
    engine->backend->store_keys(engine, batch, layer);
}

static void gather(bq_engine *engine, const bq_batch *batch, bq_rows rows) {
    if (batch->output_count && batch->output_count < batch->row_count) engine->backend->gather(engine, batch, rows);
}

// Takes `residual` through the batch's layers, and leaves the output rows at its top. It reads only the batch's counts
// and layers, so a back end may record it and repeat it.
static void walk(bq_engine *engine, const bq_batch *batch) {
    const bq_layer *last = &engine->layers[batch->layers.end - 1];
    for (const bq_layer *layer = &engine->layers[batch->layers.first]; layer < last; layer++) {
        mix(engine, batch, layer);
        feed_forward(engine, layer, batch->row_count);
    }
    // After the last mixer, a row that does not leave has no further effect, unless the head wants its hidden state.
    mix(engine, batch, last);
    if (bq_head_follows(engine, batch->layers)) {
        feed_forward(engine, last, batch->row_count);
        follow_with_head(engine, batch);
        gather(engine, batch, engine->residual);
    } else if (batch->output_count) {
        gather(engine, batch, engine->residual);
        gather(engine, batch, engine->mixed);
        feed_forward(engine, last, batch->output_count);
    }
    if (!batch->gives_logits || !batch->output_count) return;

    const bool is_head = batch->layers.first == engine->architecture.layer_count;
    const bq_input normed = {engine->residual, batch->output_count,
                             .norm = is_head ? engine->head.output_norm : engine->output_norm};
    if (is_head) engine->backend->keep_hidden(engine, batch, normed.norm);
    engine->backend->multiply(engine, normed, is_head ? &engine->head.output : &engine->output, 1,
                              (bq_output){engine->logits, .scale = engine->architecture.logit_scale});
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
    const size_t width = engine->architecture.width;
    if (!batch->layers.first)
        engine->backend->embed(engine, batch, (bq_embedding){&engine->embedding, .out = engine->residual});
    for (int s = 0, row = 0; s < batch->span_count; row += spans[s++].token_count)
        for (int t = 0; spans[s].vectors && t < spans[s].token_count; t++)
            engine->backend->copy(engine, bq_row(engine->residual, row + t), spans[s].vectors + t * width,
                                  width * sizeof(float));
}

static bool run_trunk(bq_engine *engine, bq_batch *batch, const bq_span *spans, int count, bq_layers layers,
                      bool gives_logits) {
    const int layer_count = engine->architecture.layer_count;
    if (!bq_check_layers(layers, layer_count) || !bq_check_spans(engine, spans, count, layers, gives_logits))
        return false;
    if (gives_logits && layers.end < layer_count)
        return bq_fail("logits come after layer %d, not %d", layer_count - 1, layers.end - 1);
    for (int s = 0; s < count; s++)
        if (!bq_state_reaches(engine, spans[s].state, spans[s].position, layers)) return false;

    *batch = bq_describe_spans(engine, spans, count, layers);
    batch->gives_logits = gives_logits;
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
    return run_trunk(engine, &batch, spans, span_count, layers, true) && give_logits(engine, &batch, logits);
}

bool bq_engine_step_to_vectors(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                               float *vectors) {
    const size_t width = engine->architecture.width;
    bq_batch batch;
    if (!run_trunk(engine, &batch, spans, span_count, layers, false)) return false;
    for (int row = 0; row < batch.output_count; row++)
        engine->backend->copy(engine, vectors + row * width, bq_row(engine->residual, row), width * sizeof(float));
    return engine->backend->finish(engine);
}

// ---- The MTP head ----

static bool can_draft(const bq_engine *engine, const bq_span *span, bool chained) {
    if (span->token_count != 1 || span->logit_rows != 1 || !span->position || span->vectors)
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
