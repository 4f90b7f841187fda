// The stages that look at the tokens so far: penalties and DRY.
#pragma once

#include "sampler/candidates.h"

typedef struct {
    int32_t *tokens;
    int32_t *matches; // scratch for DRY, as long as `tokens`
    int32_t length, capacity;
    // DRY's newest sequence breaker is tokens[breaker_start:breaker_end]. Both are 0 if there is none.
    int32_t breaker_start, breaker_end;
} bq_history;

// The tokens must fit, and be in the vocabulary.
void bq_history_append(bq_history *history, const bq_sampler_settings *settings, const int32_t *tokens, int32_t count);

void bq_penalties(bq_candidates *c, const bq_history *history, const bq_sampler_settings *settings);

// Lowers each token that would extend a run seen before, exponentially in the run's length. Linear in the window.
void bq_dry(bq_candidates *c, bq_history *history, const bq_sampler_settings *settings);
