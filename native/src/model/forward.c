// The forward pass.
#include "model/forward.h"

#include <string.h>

#include "backends/cpu/delta_net.h"
#include "backends/cpu/product.h"
#include "backends/cuda/gpu.h"
#include "model/draft_head.h"
#include "model/state.h"

void bq_embed(const bq_step *step, const bq_matrix *table, int row, float *out) {
    const bq_engine *engine = step->engine;
    const bq_place place = step->batch.places[row];
    bq_matrix_row(table, place.span->tokens[place.position - place.span->position], out);
    if (!table->signs) return;
    engine->kernels->hadamard(out, engine->architecture.hadamard_block, table->columns);
    engine->kernels->multiply(out, out, table->signs, table->columns);
}

bool bq_mix(bq_step *step, const bq_layer *layer) {
    bq_input normed = {step->residual, step->rows, .norm = layer->mixer_norm};
    int inputs = layer->recurrent ? BQ_DELTA_INPUTS : BQ_ATTENTION_INPUTS;
    if (!bq_product(step->engine, normed, layer->mixer_in, inputs, step->projected, false)) return false;
    if (layer->recurrent)
        bq_delta_net(step->engine, layer, &step->batch, step->projected, step->mixed);
    else
        bq_attend(step->engine, layer, step->attention, step->projected, step->mixed);
    return true;
}

bool bq_finish_layer(bq_step *step, const bq_layer *layer) {
    bq_engine *engine = step->engine;
    bq_input mixed = {.rows = step->mixed, .count = step->rows};
    bq_input normed = {step->residual, step->rows, .norm = layer->ffn_norm};
    bq_rows ups = {step->projected.values + engine->architecture.ffn_width, step->projected.pitch};
    bq_input gated = {ups, step->rows, .gates = step->projected.values};
    return bq_product(engine, mixed, &layer->mixer_out, 1, step->residual, true) &&
           bq_product(engine, normed, layer->ffn_in, BQ_FFN_INPUTS, step->projected, false) &&
           bq_product(engine, gated, &layer->ffn_out, 1, step->residual, true);
}

static void embed_rows(void *context, int begin, int end, int thread) {
    (void)thread;
    const bq_step *step = context;
    for (int row = begin; row < end; row++) bq_embed(step, &step->engine->embedding, row, bq_row(step->residual, row));
}

static void keep_logit_rows(bq_step *step) {
    step->rows = 0;
    for (int s = 0; s < step->batch.span_count; s++) {
        const int end = step->batch.first_rows[s] + step->batch.spans[s].token_count;
        for (int row = end - step->batch.spans[s].logit_rows; row < end; row++, step->rows++) {
            memmove(bq_row(step->residual, step->rows), bq_row(step->residual, row),
                    step->residual.pitch * sizeof(float));
            memmove(bq_row(step->mixed, step->rows), bq_row(step->mixed, row), step->mixed.pitch * sizeof(float));
        }
    }
}

// After the last mixer, a row that wants no logits has no further effect, unless an MTP head wants its hidden state.
static bool finish_trunk(bq_step *step, const bq_layer *last) {
    bq_engine *engine = step->engine;
    const bool has_head = engine->architecture.draft_head;
    if (has_head && !(bq_finish_layer(step, last) && bq_draft_head_follow(step))) return false;
    keep_logit_rows(step);
    if (!step->rows) return true;
    if (!has_head && !bq_finish_layer(step, last)) return false;
    bq_input normed = {step->residual, step->rows, .norm = engine->output_norm};
    return bq_product(engine, normed, &engine->output, 1, step->logits, false);
}

static bool run_trunk(bq_step *step) {
    bq_engine *engine = step->engine;
    const bq_span *spans = step->batch.spans;
    if (!bq_states_reach(engine, spans, step->batch.span_count)) return false;
    for (int s = 0; s < step->batch.span_count; s++) step->replays[s] = bq_state_enter(engine, &spans[s]);

    bq_run(engine, BQ_STAGE_INPUTS, embed_rows, step, step->rows);
    const bq_layer *last = &engine->layers[engine->architecture.layers - 1];
    for (const bq_layer *layer = engine->layers; layer < last; layer++)
        if (!bq_mix(step, layer) || !bq_finish_layer(step, layer)) return false;
    return bq_mix(step, last) && finish_trunk(step, last);
}

bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_logits *logits) {
    if (engine->gpu) return bq_gpu_step(engine, spans, span_count, logits);
    bq_step step;
    if (!bq_step_begin(&step, engine, spans, span_count, logits)) return false;
    bool done = run_trunk(&step);
    return bq_step_end(&step) && done;
}
