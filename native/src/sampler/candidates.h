// The tokens that are still in the draw, and the few operations that every stage is built from.
//
// Nothing is ever sorted as a whole. Candidates stay in the order of their ids, which fixes the order of every sum and
// sends ties to the lower id.
#pragma once

#include "bonsaiq.h"

struct bq_candidates {
    int32_t vocab_size, count;
    float *logits;      // [count]. -infinity is a token that has been ruled out; at least one has not.
    const int32_t *ids; // [count], ascending: all_ids until the first cut, then kept_ids
    int32_t *all_ids, *kept_ids;
    float *weights, *scores; // scratch
    int32_t *undecided;      // scratch
    int32_t *per_token;      // scratch indexed by token id; all zero between stages
};

// Logits saturate here, so that the difference of two is finite.
#define BQ_LOGIT_LIMIT 1e38f

static inline float bq_saturate(double logit) {
    return logit > BQ_LOGIT_LIMIT ? BQ_LOGIT_LIMIT : logit < -BQ_LOGIT_LIMIT ? -BQ_LOGIT_LIMIT : (float)logit;
}

// Where `id` stands in an ascending array, or NULL.
const int32_t *bq_find_id(const int32_t *ids, int32_t count, int32_t id);

// NULL if the token has been ruled out.
float *bq_candidate_logit(bq_candidates *c, int32_t token);

float bq_candidates_max(const bq_candidates *c);

// The sum of exp(logit - max). The terms go to `weights` unless that is NULL.
double bq_candidates_weigh(const bq_candidates *c, float max, float *weights);

// Keeps the logits from `floor` up, which must include the largest. -infinity drops just the ruled-out tokens.
void bq_keep_from(bq_candidates *c, double floor);

void bq_keep_likeliest(bq_candidates *c, int32_t count);

// Takes candidates by descending score until their weights reach `target`, and at least one and `min_keep`.
// NULL weighs each as 1.
void bq_keep_until(bq_candidates *c, const float *scores, const float *weights, double target, int32_t min_keep);

// Lists up to `count` candidates with their logits, likeliest first, and returns how many.
int32_t bq_list_likeliest(bq_candidates *c, bq_token_value *top, int32_t count);
