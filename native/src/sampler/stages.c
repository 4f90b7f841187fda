#include "sampler/stages.h"

#include <float.h>
#include <math.h> // only for functions whose results are exact or correctly rounded

#include "core/portable_math.h"

// How many of the likeliest tokens Mirostat 1 fits Zipf's law to.
enum { ZIPF_SAMPLE = 100 };

// Keeps the tokens that are at least exp(log_ratio) times as likely as the likeliest, and that one.
static void keep_within(bq_candidates *c, float max, double log_ratio) { bq_keep_from(c, max + fmin(log_ratio, 0)); }

static int32_t count_within(const bq_candidates *c, float max, double log_ratio) {
    int32_t count = 0;
    for (int32_t i = 0; i < c->count; i++) count += (double)c->logits[i] - max >= log_ratio;
    return count;
}

// The expected value of logit - max, which is log(total) less the entropy. Needs c->weights and no ruled-out token.
static double mean_gap(const bq_candidates *c, float max, double total) {
    double sum = 0;
    for (int32_t i = 0; i < c->count; i++)
        if (c->weights[i] > 1e-30f) sum += c->weights[i] * ((double)c->logits[i] - max);
    return sum / total;
}

void bq_top_n_sigma(bq_candidates *c, double n) {
    if (n <= 0) return;
    bq_keep_from(c, -INFINITY);
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < c->count; i++) sum += c->logits[i];
    const double mean = sum / c->count;
    for (int32_t i = 0; i < c->count; i++) squares += (c->logits[i] - mean) * (c->logits[i] - mean);
    keep_within(c, bq_candidates_max(c), -n * sqrt(squares / c->count));
}

void bq_typical(bq_candidates *c, double p, int32_t min_keep) {
    if (p >= 1) return;
    bq_keep_from(c, -INFINITY);
    const float max = bq_candidates_max(c);
    const double total = bq_candidates_weigh(c, max, c->weights);
    // A token's surprise equals the entropy where its logit lies this far from the largest.
    const float typical_gap = (float)mean_gap(c, max, total);
    for (int32_t i = 0; i < c->count; i++) c->scores[i] = -fabsf(c->logits[i] - max - typical_gap);
    bq_keep_until(c, c->scores, c->weights, nextafter(p * total, INFINITY), min_keep);
}

void bq_top_p(bq_candidates *c, double p, int32_t min_keep) {
    if (p >= 1) return;
    const float max = bq_candidates_max(c);
    const double total = bq_candidates_weigh(c, max, NULL);
    // All tokens below this floor together weigh less than what is to be dropped, so they need no ranking.
    keep_within(c, max, min_keep > 1 ? -INFINITY : bq_log((1 - p) * total / c->count) - 1);
    bq_candidates_weigh(c, max, c->weights);
    bq_keep_until(c, c->logits, c->weights, p * total, min_keep);
}

void bq_min_p(bq_candidates *c, double p, int32_t min_keep) {
    if (p <= 0) return;
    const float max = bq_candidates_max(c);
    if (min_keep > 1 && count_within(c, max, fmin(bq_log(p), 0)) < min_keep)
        bq_keep_likeliest(c, min_keep);
    else
        keep_within(c, max, bq_log(p));
}

void bq_exclude_top_choices(bq_candidates *c, double threshold, int32_t min_keep) {
    if (threshold > 0.5) return;
    const float max = bq_candidates_max(c);
    const double least_gap = threshold > 0 ? bq_log(threshold * bq_candidates_weigh(c, max, NULL)) : -DBL_MAX;
    if (min_keep > 1 && count_within(c, max, -DBL_MAX) - count_within(c, max, least_gap) + 1 < min_keep) return;
    float *spared = NULL;
    for (float *logit = c->logits; logit < c->logits + c->count; logit++) {
        if ((double)*logit - max < least_gap) continue;
        if (spared && *logit > *spared) {
            *logit = -INFINITY;
        } else {
            if (spared) *spared = -INFINITY;
            spared = logit;
        }
    }
}

void bq_temperature(bq_candidates *c, double temperature) {
    if (temperature < FLT_MIN) {
        bq_keep_likeliest(c, 1);
        return;
    }
    const float divisor = (float)fmin(temperature, FLT_MAX), max = bq_candidates_max(c);
    // A later penalty depends on a logit's sign, so they are shifted only if the largest would overflow.
    const float shift = fabsf(max) / divisor > 1e30f ? max : 0;
    for (int32_t i = 0, count = c->count; i < count; i++) c->logits[i] = (c->logits[i] - shift) / divisor;
}

double bq_dynamic_temperature(bq_candidates *c, double temperature, double range, double exponent) {
    if (range <= 0) return temperature;
    bq_keep_from(c, -INFINITY);
    if (c->count == 1) return 1;
    const float max = bq_candidates_max(c);
    const double total = bq_candidates_weigh(c, max, c->weights);
    const double entropy = bq_log(total) - mean_gap(c, max, total);
    const double evenness = fmax(entropy / bq_log(c->count), DBL_MIN);
    const double lowest = fmax(temperature - range, 0), highest = temperature + range;
    return lowest + (highest - lowest) * fmin(bq_pow(evenness, exponent), FLT_MAX);
}

void bq_mirostat_1(bq_candidates *c, double mu) {
    bq_token_value top[ZIPF_SAMPLE];
    const int32_t listed = bq_list_likeliest(c, top, ZIPF_SAMPLE);
    if (listed == 1) return;
    double products = 0, squares = 0;
    for (int32_t rank = 1; rank < listed; rank++) {
        double log_rank_ratio = bq_log((rank + 1.0) / rank);
        products += log_rank_ratio * ((double)top[rank - 1].value - top[rank].value);
        squares += log_rank_ratio * log_rank_ratio;
    }
    const double zipf = products / squares, excess = zipf - 1;
    const double ratio =
        fabs(excess) < 1e-9 ? 1 / bq_log(c->vocab_size) : excess / (1 - bq_pow(c->vocab_size, -excess));
    const double k = bq_exp((bq_log(ratio) + mu * BQ_LN2) / zipf);
    bq_keep_likeliest(c, k >= 1 ? (int32_t)fmin(k, c->count) : 1);
}

void bq_mirostat_2(bq_candidates *c, double mu) {
    const float max = bq_candidates_max(c);
    const double log_ratio = bq_log(bq_candidates_weigh(c, max, NULL)) - mu * BQ_LN2;
    if (log_ratio > 0)
        bq_keep_likeliest(c, 1);
    else
        keep_within(c, max, log_ratio);
}
