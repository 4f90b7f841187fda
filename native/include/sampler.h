// Turns a row of logits into a token. Every result is the same, bit for bit, on every CPU.
#pragma once

typedef struct bq_sampler bq_sampler;

// Scratch for one draw at a time. Any number of samplers over one vocabulary may share it.
typedef struct bq_candidates bq_candidates;

typedef enum {
    BQ_SAMPLE_PENALTIES,
    BQ_SAMPLE_DRY,
    BQ_SAMPLE_TOP_N_SIGMA,
    BQ_SAMPLE_TOP_K,
    BQ_SAMPLE_TYP_P,
    BQ_SAMPLE_TOP_P,
    BQ_SAMPLE_MIN_P,
    BQ_SAMPLE_XTC,
    BQ_SAMPLE_TEMPERATURE,
} bq_sampler_stage;

typedef struct {
    int32_t token;
    float value;
} bq_token_value;

enum { BQ_DRY_MAX_TAIL = 20 };

// What remains of a sequence breaker after a token that ends with its beginning.
typedef struct {
    int32_t length; // at least 1
    int32_t tokens[BQ_DRY_MAX_TAIL];
    const int32_t *heads; // the tokens that it may follow, ascending
    int32_t head_count;
} bq_dry_tail;

// The arrays are borrowed: they must outlive the sampler.
typedef struct {
    int32_t vocab_size;
    uint64_t seed, choice;

    const bq_token_value *biases; // -infinity bans a token
    int32_t bias_count;
    const int32_t *last_resorts; // tokens that are drawn only when no other is allowed
    int32_t last_resort_count;
    const bq_sampler_stage *stages;
    int32_t stage_count;

    double temperature, dynatemp_range, dynatemp_exponent;
    int32_t top_k, min_keep;
    double top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold;
    int32_t mirostat; // 1 or 2 replaces the stages by temperature and that version of Mirostat
    double mirostat_tau, mirostat_eta;

    double repeat_penalty, presence_penalty, frequency_penalty;
    int32_t repeat_last_n;

    double dry_multiplier, dry_base;
    int32_t dry_allowed_length, dry_penalty_last_n;
    const bool *dry_breaks; // [vocab_size]: the token holds a whole breaker. NULL if none does.
    const bq_dry_tail *dry_tails;
    int32_t dry_tail_count;
} bq_sampler_settings;

bq_candidates *bq_candidates_new(int32_t vocab_size);
void bq_candidates_free(bq_candidates *candidates);

// `capacity` is the longest history, prompt included, that it will be given.
bq_sampler *bq_sampler_new(const bq_sampler_settings *settings, int32_t capacity);
void bq_sampler_free(bq_sampler *sampler);

// Appends to the history, which penalties and DRY read and whose length keys the noise.
bool bq_sampler_accept(bq_sampler *sampler, const int32_t *tokens, int32_t count);

// Rewinding undoes all accepts and draws since the mark, so that drafts can be drawn ahead.
void bq_sampler_mark(bq_sampler *sampler);
void bq_sampler_rewind(bq_sampler *sampler);

double bq_sampler_mu(const bq_sampler *sampler);
void bq_sampler_set_mu(bq_sampler *sampler, double mu);

// While DRY is paused it penalises nothing. The history still grows.
void bq_sampler_pause_dry(bq_sampler *sampler, bool paused);

// Makes every token a candidate, with its entry of logits[vocab_size]. Fails if one is not finite.
bool bq_candidates_load(bq_candidates *candidates, const float *logits);

// Runs the chain on candidates that have just been loaded. `mask` has a bit for each allowed token, or is NULL.
// Fails if no token is allowed. After any failure, the candidates must be loaded again.
bool bq_sampler_apply(bq_sampler *sampler, bq_candidates *candidates, const uint32_t *mask);

// Draws from what bq_sampler_apply() left, and moves Mirostat's state. The token is not yet accepted.
int32_t bq_sampler_draw(bq_sampler *sampler, bq_candidates *candidates);

// Writes logits[vocab_size], with -infinity for each token that is no candidate.
void bq_candidates_store(const bq_candidates *candidates, float *logits);

// Log-probabilities among the candidates: that of `chosen->token`, and those of the `count` likeliest. All are finite.
// Returns how many it wrote to `top`.
int32_t bq_candidates_logprobs(bq_candidates *candidates, bq_token_value *chosen, bq_token_value *top, int32_t count);
