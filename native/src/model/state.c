#include "model/state.h"

#include <string.h>

#include "backends/cpu/delta_net.h"
#include "backends/cuda/gpu.h"
#include "core/handle.h"

static size_t hidden_bytes(const bq_architecture *a) { return a->draft_head * a->width * sizeof(float); }

size_t bq_state_bytes(const bq_architecture *a, size_t recurrent_layers) {
    return recurrent_layers * bq_delta_state_bytes(a) + hidden_bytes(a);
}

size_t bq_draft_log_bytes(const bq_architecture *a, size_t recurrent_layers, int drafts) {
    return recurrent_layers * bq_delta_log_bytes(a, drafts) + (drafts + 1) * hidden_bytes(a);
}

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

bool bq_state_reaches(const bq_engine *engine, int state, int position) {
    const bq_state_mark mark = engine->marks[state];
    return position == 0 || (position >= mark.position && position - mark.position <= mark.logged_drafts) ||
           bq_fail("state %d holds %d tokens and %d drafts, so it cannot go on at position %d", state, mark.position,
                   mark.logged_drafts, position);
}

bool bq_states_reach(const bq_engine *engine, const bq_span *spans, int span_count) {
    for (int s = 0; engine->sizes.state_bytes && s < span_count; s++)
        if (!bq_state_reaches(engine, spans[s].state, spans[s].position)) return false;
    return true;
}

static void clear(bq_engine *engine, int state) {
    if (engine->gpu)
        bq_gpu_clear(engine->gpu, bq_state(engine, state), engine->sizes.state_bytes);
    else
        memset(bq_state(engine, state), 0, engine->sizes.state_bytes);
}

int bq_state_enter(bq_engine *engine, const bq_span *span) {
    if (!engine->sizes.state_bytes) return 0;
    const int replays = span->position ? span->position - engine->marks[span->state].position : 0;
    if (!span->position) clear(engine, span->state);
    if (replays && engine->architecture.draft_head)
        bq_copy(engine, bq_state_hidden(engine, span->state, 0), bq_state_hidden(engine, span->state, replays),
                hidden_bytes(&engine->architecture));
    engine->marks[span->state] =
        (bq_state_mark){span->position + span->token_count - span->draft_rows, span->draft_rows};
    return replays;
}

static bool settle(bq_engine *engine, int state, int position) {
    if (engine->gpu) return bq_gpu_settle(engine, state, position);
    const bq_span empty = {.position = position, .state = state};
    const int first_row = 0, replays = bq_state_enter(engine, &empty);
    const bq_batch batch = {.spans = &empty, .span_count = 1, .first_rows = &first_row, .replays = &replays};
    for (int l = 0; replays && l < engine->architecture.layers; l++)
        if (engine->layers[l].recurrent) bq_delta_net(engine, &engine->layers[l], &batch, (bq_rows){0}, (bq_rows){0});
    return true;
}

bool bq_engine_copy_state(bq_engine *engine, int32_t to, int32_t from, int32_t position) {
    if (!engine->sizes.state_bytes) return true;
    if (!bq_state_exists(engine, to) || !bq_state_exists(engine, from) || !bq_state_reaches(engine, from, position))
        return false;
    if (!settle(engine, from, position)) return false;
    bq_copy(engine, bq_state(engine, to), bq_state(engine, from), engine->sizes.state_bytes);
    engine->marks[to] = engine->marks[from];
    return true;
}

bool bq_engine_move_state(bq_engine *engine, int32_t state, int32_t position) {
    if (!engine->sizes.state_bytes) return true;
    if (!bq_state_exists(engine, state)) return false;
    if (position < 0) return bq_fail("position %d is out of range", position);
    engine->marks[state] = (bq_state_mark){.position = position};
    return true;
}
