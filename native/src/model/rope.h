// Rotary position embedding.
#pragma once

#include "model/model.h"

void bq_rope_set_frequencies(bq_engine *engine);

// Writes each pair's cosine, then each pair's sine. `position` may be negative.
void bq_rope_angles(const bq_engine *engine, int position, float *angles);

// The same for a token's own position, with YaRN's magnitude.
void bq_rope_token_angles(const bq_engine *engine, int position, float *angles);

// Pairs come out as (i, i + dimensions / 2) however they went in. Queries and keys move alike, so their products stand.
void bq_rope_turn(float *head, const float *angles, int dimensions, bool adjacent);
