#include "model/draft_head.h"

#include <string.h>

#include "backends/cpu/product.h"
#include "backends/cuda/gpu.h"
#include "core/handle.h"
#include "model/forward.h"
#include "model/state.h"

// Hidden rows are kept as the head reads them: through the norm of the layers that made them, then through its own.
static void keep_hidden(const bq_step *step, int row, const float *final_norm, float *out) {
    const bq_engine *engine = step->engine;
    const bq_architecture *a = &engine->architecture;
    engine->kernels->rms_norm(out, bq_row(step->residual, row), final_norm, a->norm_epsilon, a->width);
    engine->kernels->rms_norm(out, out, engine->head.hidden_norm, a->norm_epsilon, a->width);
}

// The head's input row, in `projected`: the token's half, then the hidden half.
static float *hidden_half(const bq_step *step, int row) {
    return bq_row(step->projected, row) + step->engine->architecture.width;
}

static void embed_halves(void *context, int begin, int end, int thread) {
    (void)thread;
    const bq_step *step = context;
    const bq_engine *engine = step->engine;
    for (int row = begin; row < end; row++) {
        float *half = bq_row(step->projected, row);
        bq_embed(step, &engine->head.embedding, row, half);
        engine->kernels->rms_norm(half, half, engine->head.token_norm, engine->architecture.norm_epsilon,
                                  engine->architecture.width);
    }
}

static bool join(bq_step *step, bq_rows out) {
    bq_run(step->engine, BQ_STAGE_INPUTS, embed_halves, step, step->rows);
    bq_input halves = {.rows = step->projected, .count = step->rows};
    return bq_product(step->engine, halves, &step->engine->head.join, 1, out, false);
}

bool bq_draft_head_follow(bq_step *step) {
    bq_engine *engine = step->engine;
    const bq_architecture *a = &engine->architecture;
    for (int s = 0; s < step->batch.span_count; s++) {
        const bq_span *span = &step->batch.spans[s];
        const int first = step->batch.first_rows[s], last_certain = first + span->token_count - span->draft_rows - 1;
        memcpy(hidden_half(step, first), bq_state_hidden(engine, span->state, 0), a->width * sizeof(float));
        for (int row = first + 1; row < first + span->token_count; row++)
            keep_hidden(step, row - 1, engine->output_norm, hidden_half(step, row));
        for (int drafts = 0; drafts <= span->draft_rows; drafts++)
            keep_hidden(step, last_certain + drafts, engine->output_norm, bq_state_hidden(engine, span->state, drafts));
    }

    const bq_layer *layer = &engine->layers[a->layers];
    bq_input normed = {step->mixed, step->rows, .norm = layer->mixer_norm};
    bq_rows keys = {step->projected.values + bq_query_width(a), step->projected.pitch};
    if (!join(step, step->mixed) || !bq_product(engine, normed, &layer->mixer_in[BQ_KEY], 2, keys, false)) return false;
    bq_store_keys(engine, layer, step->attention, step->projected);
    return true;
}

static bool can_draft(const bq_engine *engine, const bq_span *span, bool chained) {
    if (span->token_count != 1 || span->logit_rows != 1 || !span->position)
        return bq_fail("the MTP head takes one token per span, after at least one other, and gives its logits");
    return bq_state_can_draft(engine, span->state) &&
           (chained || bq_state_reaches(engine, span->state, span->position));
}

const float *bq_draft_head_input(const bq_engine *engine, const bq_span *span, bool chained) {
    if (!can_draft(engine, span, chained)) return NULL;
    return chained ? bq_state_chained_hidden(engine, span->state)
                   : bq_state_hidden(engine, span->state, span->position - engine->marks[span->state].position);
}

static bool run_head(bq_step *step, bool chained) {
    bq_engine *engine = step->engine;
    const bq_layer *layer = &engine->layers[engine->architecture.layers];
    for (int s = 0; s < step->batch.span_count; s++) {
        const float *hidden = bq_draft_head_input(engine, &step->batch.spans[s], chained);
        if (!hidden) return false;
        memcpy(hidden_half(step, s), hidden, engine->architecture.width * sizeof *hidden);
    }
    if (!join(step, step->residual) || !bq_mix(step, layer) || !bq_finish_layer(step, layer)) return false;
    for (int row = 0; row < step->rows; row++)
        keep_hidden(step, row, engine->head.output_norm, bq_state_chained_hidden(engine, step->batch.spans[row].state));
    bq_input normed = {step->residual, step->rows, .norm = engine->head.output_norm};
    return bq_product(engine, normed, &engine->head.output, 1, step->logits, false);
}

bool bq_engine_draft(bq_engine *engine, const bq_span *spans, int32_t span_count, bool chained, bq_logits *logits) {
    if (!engine->architecture.draft_head) return bq_fail("this model has no MTP head");
    if (engine->gpu) return bq_gpu_draft(engine, spans, span_count, chained, logits);
    bq_step step;
    if (!bq_step_begin(&step, engine, spans, span_count, logits)) return false;
    bool done = run_head(&step, chained);
    return bq_step_end(&step) && done;
}
