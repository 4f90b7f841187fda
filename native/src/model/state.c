#include "model/state.h"

#include "core/handle.h"
#include "core/numbers.h"

float *bq_state_chained_hidden(const bq_engine *engine, int state) {
    return (float *)bq_draft_log(engine, state + 1) - engine->architecture.width;
}

float *bq_state_hidden(const bq_engine *engine, int state, int drafts) {
    const size_t width = engine->architecture.width;
    if (!drafts) return (float *)bq_state(engine, state + 1) - width;
    return bq_state_chained_hidden(engine, state) - (engine->capacity.max_draft_rows + 1 - drafts) * width;
}

bool bq_state_exists(const bq_engine *engine, int state) {
    return (state >= 0 && state < engine->capacity.states) ||
           bq_fail("state %d is outside the pool of %d", state, engine->capacity.states);
}

bool bq_state_can_draft(const bq_engine *engine, int state) {
    return state < engine->capacity.drafting_states || bq_fail("state %d has no log for drafts", state);
}

static int *positions_of(const bq_engine *engine, int state) {
    return engine->state_positions + state * engine->architecture.layer_count;
}

// The MTP head has no position of its own.
static int trunk_end(const bq_engine *engine, bq_layers layers) {
    return bq_min(layers.end, engine->architecture.layer_count);
}

int bq_state_position(const bq_engine *engine, int state, int layer) { return positions_of(engine, state)[layer]; }

void bq_state_mark(bq_engine *engine, int state, bq_layers layers, int position, int drafts) {
    for (int l = layers.first; l < trunk_end(engine, layers); l++) positions_of(engine, state)[l] = position;
    engine->logged_drafts[state] = drafts;
}

bool bq_state_reaches(const bq_engine *engine, int state, int position, bq_layers layers) {
    if (!engine->sizes.state_bytes || !position) return true;
    const int drafts = bq_is_trunk(engine, layers) ? engine->logged_drafts[state] : 0;
    for (int l = layers.first; l < trunk_end(engine, layers); l++) {
        const int held = positions_of(engine, state)[l];
        if (position < held || position - held > drafts)
            return bq_fail("state %d holds %d tokens and %d drafts in layer %d, so it cannot go on at position %d",
                           state, held, drafts, l, position);
    }
    return true;
}

int bq_state_replays(const bq_engine *engine, const bq_span *span, bq_layers layers) {
    return span->position && bq_is_trunk(engine, layers) ? span->position - *positions_of(engine, span->state) : 0;
}

void bq_state_enter(bq_engine *engine, const bq_span *span, bq_layers layers) {
    const bq_architecture *a = &engine->architecture;
    if (!engine->sizes.state_bytes) return;
    const size_t first = engine->layers[layers.first].state_at;
    const size_t end = layers.end == a->layer_count ? engine->sizes.state_bytes : engine->layers[layers.end].state_at;
    const int replays = bq_state_replays(engine, span, layers);
    if (!span->position) engine->backend->clear(engine, bq_state(engine, span->state) + first, end - first);
    if (replays && a->draft_head)
        engine->backend->copy(engine, bq_state_hidden(engine, span->state, 0),
                              bq_state_hidden(engine, span->state, replays), a->width * sizeof(float));
    bq_state_mark(engine, span->state, layers, span->position + span->token_count - span->draft_rows, span->draft_rows);
}
