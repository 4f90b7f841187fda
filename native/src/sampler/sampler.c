// The chain: mask, bias, the stages in the order asked for, and the draw.
#include <math.h>

#include "core/handle.h"
#include "core/portable_math.h"
#include "sampler/noise.h"
#include "sampler/repetition.h"
#include "sampler/stages.h"

struct bq_sampler {
    bq_sampler_settings settings;
    bq_history history, marked_history;
    double mu, marked_mu;
    bool dry_is_paused;
};

static bool check_token(const bq_sampler_settings *settings, int32_t token) {
    return (token >= 0 && token < settings->vocab_size) ||
           bq_fail("token %d is not among the model's %d tokens", token, settings->vocab_size);
}

static bool check_settings(const bq_sampler_settings *settings) {
    for (int32_t i = 0; i < settings->bias_count; i++)
        if (!check_token(settings, settings->biases[i].token)) return false;
    for (int32_t i = 0; i < settings->last_resort_count; i++)
        if (!check_token(settings, settings->last_resorts[i])) return false;
    return true;
}

bq_sampler *bq_sampler_new(const bq_sampler_settings *settings, int32_t capacity) {
    if (capacity < 0) {
        bq_fail("a history cannot hold %d tokens", capacity);
        return NULL;
    }
    if (!check_settings(settings)) return NULL;
    bq_sampler *sampler = bq_handle_new(sizeof *sampler + 2 * (size_t)capacity * sizeof(int32_t));
    if (!sampler) return NULL;
    int32_t *arrays = (int32_t *)(sampler + 1);
    sampler->settings = *settings;
    sampler->history = (bq_history){.tokens = arrays, .matches = arrays + capacity, .capacity = capacity};
    sampler->mu = 2 * settings->mirostat_tau;
    bq_sampler_mark(sampler);
    return sampler;
}

void bq_sampler_free(bq_sampler *sampler) { bq_handle_free(sampler); }

bool bq_sampler_accept(bq_sampler *sampler, const int32_t *tokens, int32_t count) {
    bq_history *history = &sampler->history;
    if (count > history->capacity - history->length)
        return bq_fail("the sampler's history is full at %d tokens", history->capacity);
    for (int32_t i = 0; i < count; i++)
        if (!check_token(&sampler->settings, tokens[i])) return false;
    bq_history_append(history, &sampler->settings, tokens, count);
    return true;
}

void bq_sampler_mark(bq_sampler *sampler) {
    sampler->marked_history = sampler->history;
    sampler->marked_mu = sampler->mu;
}

void bq_sampler_rewind(bq_sampler *sampler) {
    sampler->history = sampler->marked_history;
    sampler->mu = sampler->marked_mu;
}

double bq_sampler_mu(const bq_sampler *sampler) { return sampler->mu; }

void bq_sampler_set_mu(bq_sampler *sampler, double mu) { sampler->mu = mu; }

void bq_sampler_pause_dry(bq_sampler *sampler, bool paused) { sampler->dry_is_paused = paused; }

static uint64_t noise_key(const bq_sampler *sampler, bq_noise_purpose purpose) {
    return bq_noise_key(sampler->settings.seed, sampler->settings.choice, purpose, (uint64_t)sampler->history.length);
}

static void apply_mask(float *logits, int32_t count, const uint32_t *mask) {
    for (int32_t word = 0; word < count / 32; word++) {
        float *run = logits + word * 32;
        if (mask[word] == 0)
            for (int bit = 0; bit < 32; bit++) run[bit] = -INFINITY;
        else
            for (uint32_t refused = ~mask[word]; refused; refused &= refused - 1)
                run[__builtin_ctz(refused)] = -INFINITY;
    }
    for (int32_t id = count / 32 * 32; id < count; id++)
        if (!(mask[id / 32] >> id % 32 & 1)) logits[id] = -INFINITY;
}

static void apply_biases(bq_candidates *c, const bq_sampler_settings *settings) {
    for (int32_t i = 0; i < settings->bias_count; i++) {
        const bq_token_value bias = settings->biases[i];
        float *logit = bq_candidate_logit(c, bias.token);
        if (logit) *logit = bias.value == -INFINITY ? -INFINITY : bq_saturate((double)*logit + bias.value);
    }
}

// Rules out the last resorts, unless they are all that is left. False if nothing is.
static bool withhold_last_resorts(bq_candidates *c, const bq_sampler_settings *settings) {
    const int32_t *tokens = settings->last_resorts;
    float *withheld = c->scores;
    for (int32_t i = 0; i < settings->last_resort_count; i++) withheld[tokens[i]] = c->logits[tokens[i]];
    for (int32_t i = 0; i < settings->last_resort_count; i++) c->logits[tokens[i]] = -INFINITY;
    if (bq_candidates_max(c) > -INFINITY) return true;
    for (int32_t i = 0; i < settings->last_resort_count; i++) c->logits[tokens[i]] = withheld[tokens[i]];
    return bq_candidates_max(c) > -INFINITY;
}

static void run_stage(bq_sampler *sampler, bq_candidates *c, bq_sampler_stage stage) {
    const bq_sampler_settings *s = &sampler->settings;
    switch (stage) {
    case BQ_SAMPLE_PENALTIES: bq_penalties(c, &sampler->history, s); break;
    case BQ_SAMPLE_DRY:
        if (!sampler->dry_is_paused) bq_dry(c, &sampler->history, s);
        break;
    case BQ_SAMPLE_TOP_N_SIGMA: bq_top_n_sigma(c, s->top_n_sigma); break;
    case BQ_SAMPLE_TOP_K: bq_keep_likeliest(c, s->top_k > 0 ? s->top_k : c->count); break;
    case BQ_SAMPLE_TYP_P: bq_typical(c, s->typical_p, s->min_keep); break;
    case BQ_SAMPLE_TOP_P: bq_top_p(c, s->top_p, s->min_keep); break;
    case BQ_SAMPLE_MIN_P: bq_min_p(c, s->min_p, s->min_keep); break;
    case BQ_SAMPLE_XTC:
        if (bq_noise_uniform(noise_key(sampler, BQ_NOISE_XTC)) < s->xtc_probability)
            bq_exclude_top_choices(c, s->xtc_threshold, s->min_keep);
        break;
    case BQ_SAMPLE_TEMPERATURE:
        bq_temperature(c, bq_dynamic_temperature(c, s->temperature, s->dynatemp_range, s->dynatemp_exponent));
        break;
    }
}

bool bq_sampler_apply(bq_sampler *sampler, bq_candidates *c, const uint32_t *mask) {
    const bq_sampler_settings *s = &sampler->settings;
    if (c->vocab_size != s->vocab_size || c->count != s->vocab_size)
        return bq_fail("a sampler of %d tokens was given %d candidates", s->vocab_size, c->count);
    if (mask) apply_mask(c->logits, c->count, mask);
    apply_biases(c, s);
    if (!withhold_last_resorts(c, s))
        return bq_fail("logit_bias bans every token%s", mask ? " that the constraint allows here" : "");
    if (s->mirostat) {
        bq_temperature(c, s->temperature);
        (s->mirostat == 1 ? bq_mirostat_1 : bq_mirostat_2)(c, sampler->mu);
    } else {
        for (int32_t i = 0; i < s->stage_count; i++) run_stage(sampler, c, s->stages[i]);
    }
    return true;
}

// The index of the largest logit + Gumbel noise, which is a draw from the softmax.
static int32_t gumbel_argmax(const bq_candidates *c, float max, uint64_t key) {
    int32_t best = 0;
    double best_score = -INFINITY;
    for (int32_t i = 0; i < c->count; i++) {
        const double gap = (double)c->logits[i] - max;
        const uint64_t bits = bq_noise_bits(key, (uint64_t)c->ids[i]);
        // The noise is below -log(1 - u), which the leading ones of u bound. That spares nearly every logarithm.
        if (gap + (__builtin_clzll(~bits | 1) + 2) * BQ_LN2 <= best_score) continue;
        const double score = gap - bq_log(-bq_log(bq_noise_uniform(bits)));
        if (score > best_score) best = i, best_score = score;
    }
    return best;
}

int32_t bq_sampler_draw(bq_sampler *sampler, bq_candidates *c) {
    const float max = bq_candidates_max(c);
    const int32_t drawn = gumbel_argmax(c, max, noise_key(sampler, BQ_NOISE_DRAW));
    if (sampler->settings.mirostat) {
        const double surprise = (bq_log(bq_candidates_weigh(c, max, NULL)) - ((double)c->logits[drawn] - max)) / BQ_LN2;
        sampler->mu -= sampler->settings.mirostat_eta * (surprise - sampler->settings.mirostat_tau);
    }
    return c->ids[drawn];
}
