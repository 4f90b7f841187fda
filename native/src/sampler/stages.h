// The stages that look only at the logits. Each leaves at least one candidate, whatever its settings.
#pragma once

#include "sampler/candidates.h"

#define BQ_LN2 0.6931471805599453

void bq_top_n_sigma(bq_candidates *c, double n);

// These four leave at least `min_keep` candidates, if there are that many.
void bq_typical(bq_candidates *c, double p, int32_t min_keep);
void bq_top_p(bq_candidates *c, double p, int32_t min_keep);
void bq_min_p(bq_candidates *c, double p, int32_t min_keep);
// Of the tokens whose probability reaches the threshold, leaves only the least likely.
void bq_exclude_top_choices(bq_candidates *c, double threshold, int32_t min_keep);

// Greedy from 0 down.
void bq_temperature(bq_candidates *c, double temperature);

// The temperature within `range` of the given one that the candidates' entropy calls for.
double bq_dynamic_temperature(bq_candidates *c, double temperature, double range, double exponent);

// `mu` is the surprise, in bits, beyond which tokens are cut off.
void bq_mirostat_1(bq_candidates *c, double mu);
void bq_mirostat_2(bq_candidates *c, double mu);
