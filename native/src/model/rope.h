// The angles of the rotary position embedding.
#pragma once

#include "model/engine.h"

bq_attention_kind bq_attention_kind_of(const bq_attention_spec *spec);

// Writes each pair's cosine, then each pair's sine. `position` may be negative.
void bq_rope_angles(const bq_attention_kind *kind, int position, float *angles);

// The same for a token's own position, with YaRN's magnitude.
void bq_rope_token_angles(const bq_attention_kind *kind, int position, float *angles);
