// The MTP head: one attention layer whose row at position p joins the token at p to the hidden state at p - 1.
#pragma once

#include "engine/step.h"

// Gives the head its keys and values for the rows that the trunk has just finished. They depend on the head's input
// alone, so the rest of its layer is not run.
bool bq_draft_head_follow(bq_step *step);
