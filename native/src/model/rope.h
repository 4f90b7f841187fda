// The angles of the rotary position embedding.
#pragma once

#include "model/engine.h"

bq_attention_kind bq_attention_kind_of(const bq_attention_spec *spec);

// Writes each pair's cosine, then each pair's sine. `distance` may be negative.
void bq_rope_angles(const bq_attention_kind *kind, int distance, float *angles);

// The same for a token's own place (t, y, x), with the scaling's magnitude.
void bq_rope_token_angles(const bq_attention_kind *kind, const int32_t place[3], float *angles);
