// The pool of recurrent states, and the logs that let drafts be taken back.
//
//     a state:  each layer's part | the hidden row that the MTP head pairs with the next token
//     its log:  each layer's part | one such row per draft | the head's own last hidden row
//
// A DeltaNet layer and a convolution have a part of both. A layer with a window has its ring in the state.
#pragma once

#include "model/engine.h"

static inline uint8_t *bq_state(const bq_engine *engine, int state) {
    return engine->buffers[BQ_STATES].base + state * engine->sizes.state_bytes;
}

static inline uint8_t *bq_draft_log(const bq_engine *engine, int state) {
    return engine->buffers[BQ_DRAFT_LOGS].base + state * engine->sizes.draft_log_bytes;
}

// The hidden row after `drafts` of the logged drafts, and the one after the head's last call.
float *bq_state_hidden(const bq_engine *engine, int state, int drafts);
float *bq_state_chained_hidden(const bq_engine *engine, int state);

bool bq_state_exists(const bq_engine *engine, int state);
bool bq_state_can_draft(const bq_engine *engine, int state);

// Whether these layers of the state hold `position` tokens or, if they are the trunk, would with some logged drafts.
bool bq_state_reaches(const bq_engine *engine, int state, int position, bq_layers layers);

// How many of the logged drafts the span accepts, which each recurrent layer must replay.
int bq_state_replays(const bq_engine *engine, const bq_span *span, bq_layers layers);

int bq_state_position(const bq_engine *engine, int state, int layer);
void bq_state_mark(bq_engine *engine, int state, bq_layers layers, int position, int drafts);

// Readies the span's state and marks where it will end.
void bq_state_enter(bq_engine *engine, const bq_span *span, bq_layers layers);
