// The pool of recurrent states, and the logs that let drafts be taken back.
//
//     a state:  each DeltaNet layer's part | the hidden row that the MTP head pairs with the next token
//     its log:  each DeltaNet layer's part | one such row per draft | the head's own last hidden row
#pragma once

#include "model/model.h"

size_t bq_state_bytes(const bq_architecture *architecture, size_t recurrent_layers);
size_t bq_draft_log_bytes(const bq_architecture *architecture, size_t recurrent_layers, int drafts);

static inline uint8_t *bq_state(const bq_engine *engine, int state) {
    return engine->states.base + state * engine->sizes.state_bytes;
}

static inline uint8_t *bq_draft_log(const bq_engine *engine, int state) {
    return engine->draft_logs.base + state * engine->sizes.draft_log_bytes;
}

// The hidden row after `drafts` of the logged drafts, and the one after the head's last call.
float *bq_state_hidden(const bq_engine *engine, int state, int drafts);
float *bq_state_chained_hidden(const bq_engine *engine, int state);

bool bq_state_exists(const bq_engine *engine, int state);
bool bq_state_can_draft(const bq_engine *engine, int state);

// Whether the state holds `position` tokens, or would with some of its logged drafts.
bool bq_state_reaches(const bq_engine *engine, int state, int position);
bool bq_states_reach(const bq_engine *engine, const bq_span *spans, int span_count);

// Readies the span's state and marks where it will end. Returns how many drafts each DeltaNet layer must replay.
int bq_state_enter(bq_engine *engine, const bq_span *span);
