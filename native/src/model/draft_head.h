// The MTP head: one attention layer whose row at position p joins the token at p to the hidden state at p - 1.
#pragma once

#include "model/step.h"

// Gives the head its keys and values for the rows that the trunk has just finished. They depend on the head's input
// alone, so the rest of its layer is not run.
bool bq_draft_head_follow(bq_step *step);

// The hidden row that bq_engine_draft() pairs with the span's token. NULL, with the error set, if the span is unfit.
const float *bq_draft_head_input(const bq_engine *engine, const bq_span *span, bool chained);
