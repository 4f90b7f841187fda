// Drives the sampler with random and extreme settings, for the sanitizers to watch. Every array is exactly as long as
// it must be, so that a read past its end is seen.
#include <math.h>

#include "check.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(array) (array)[below(COUNT(array))]

enum { STEPS = 6, STAGES = 10, BIASES = 4 };

static const double REALS[] = {0, 1, -1, 0.05, 0.5, 0.95, 1.75, 5, 1e-300, 1e-37, 1.0000001, 1e6, -1e6};
static const int32_t COUNTS[] = {0, 1, 2, 40, 300, INT32_MAX};
static const int32_t WINDOWS[] = {-1, -1, 0, 1, 7, INT32_MAX};

static uint32_t below(size_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 33) % bound);
}

static bq_sampler_settings random_numbers(int32_t vocab) {
    bq_sampler_settings s = {.vocab_size = vocab, .seed = below(1000), .mirostat = below(2) ? 0 : below(3)};
    double *reals[] = {&s.temperature,
                       &s.dynatemp_range,
                       &s.dynatemp_exponent,
                       &s.top_p,
                       &s.min_p,
                       &s.typical_p,
                       &s.top_n_sigma,
                       &s.xtc_probability,
                       &s.xtc_threshold,
                       &s.mirostat_tau,
                       &s.mirostat_eta,
                       &s.dry_multiplier,
                       &s.presence_penalty,
                       &s.frequency_penalty,
                       &s.dry_base};
    for (size_t i = 0; i < COUNT(reals); i++) *reals[i] = PICK(REALS);
    s.repeat_penalty = fabs(PICK(REALS)) + 1e-300;
    s.top_k = PICK(COUNTS);
    s.min_keep = PICK(COUNTS);
    s.dry_allowed_length = PICK(COUNTS);
    s.repeat_last_n = PICK(WINDOWS);
    s.dry_penalty_last_n = PICK(WINDOWS);
    return s;
}

static void step(bq_sampler *sampler, bq_candidates *candidates, int32_t vocab) {
    static const float scales[] = {0, 1e-3f, 1e-2f, 1e34f};
    const int32_t words = (vocab + 31) / 32, wanted = (int32_t)below(120);
    float *logits = malloc(vocab * sizeof *logits), scale = PICK(scales);
    uint32_t *mask = malloc(words * sizeof *mask);
    bq_token_value *top = malloc(wanted * sizeof *top);
    for (int32_t id = 0; id < vocab; id++) logits[id] = ((float)below(2000) - 1000) * scale;
    for (int32_t word = 0; word < words; word++) mask[word] = below(3) ? below(1u << 31) * 3u : 0;
    mask[0] |= 1;
    const bool masked = below(2);

    CHECK(bq_candidates_load(candidates, logits) && bq_sampler_apply(sampler, candidates, masked ? mask : NULL));
    bq_token_value chosen = {.token = bq_sampler_draw(sampler, candidates)};
    CHECK(chosen.token >= 0 && chosen.token < vocab && (!masked || mask[chosen.token / 32] >> chosen.token % 32 & 1));
    const int32_t listed = bq_candidates_logprobs(candidates, &chosen, top, wanted);
    CHECK(chosen.value <= 0 && chosen.value > -60 && isfinite(bq_sampler_mu(sampler)));
    for (int32_t i = 0; i < listed; i++) CHECK(isfinite(top[i].value) && top[i].value <= (i ? top[i - 1].value : 0));
    bq_candidates_store(candidates, logits);
    CHECK(isfinite(logits[chosen.token]) && bq_sampler_accept(sampler, &chosen.token, 1));
    free(logits), free(mask), free(top);
}

static void run_reply(int32_t vocab) {
    static const float bias_values[] = {1, -100, 3e38f, -3e38f, INFINITY, -INFINITY};
    const int32_t few = vocab < 3 ? vocab : 3, prompt_length = (int32_t)below(300), last = vocab - 1;
    bq_sampler_stage stages[STAGES];
    bq_token_value biases[BIASES];
    for (int i = 0; i < STAGES; i++) stages[i] = below(BQ_SAMPLE_TEMPERATURE + 1);
    // Token 0 is never banned or masked, so a draw is always possible.
    for (int i = 0; i < BIASES; i++) biases[i] = (bq_token_value){last - (int32_t)below(vocab / 2 + !last), 0};
    for (int i = 0; i < BIASES && last; i++) biases[i].value = PICK(bias_values);
    bool *breaks = calloc(vocab, sizeof *breaks);
    breaks[last] = true;
    const bq_dry_tail tails[] = {{2, {0, 1}, &last, 1}, {BQ_DRY_MAX_TAIL, {0}, (int32_t[]){0, 1}, 2}};

    bq_sampler_settings settings = random_numbers(vocab);
    settings.stages = stages, settings.stage_count = (int32_t)below(STAGES + 1);
    settings.biases = biases, settings.bias_count = (int32_t)below(BIASES + 1);
    settings.last_resorts = (int32_t[]){0}, settings.last_resort_count = (int32_t)below(2);
    settings.dry_breaks = breaks, settings.dry_tails = tails, settings.dry_tail_count = COUNT(tails);

    bq_candidates *candidates = bq_candidates_new(vocab);
    bq_sampler *sampler = bq_sampler_new(&settings, prompt_length + STEPS);
    CHECK(candidates && sampler);
    for (int32_t i = 0, variety = 1 + (int32_t)below(few); i < prompt_length; i++)
        CHECK(bq_sampler_accept(sampler, &(int32_t){(int32_t)below(variety)}, 1));
    for (int i = 0; i < STEPS; i++) {
        bq_sampler_mark(sampler);
        step(sampler, candidates, vocab);
        bq_sampler_rewind(sampler);
        step(sampler, candidates, vocab);
    }
    CHECK(!bq_sampler_accept(sampler, &last, 1));
    bq_sampler_rewind(sampler);
    CHECK(!bq_sampler_accept(sampler, &vocab, 1));
    step(sampler, candidates, vocab);
    bq_candidates_free(candidates);
    bq_sampler_free(sampler);
    free(breaks);
}

int main(void) {
    static const int32_t vocabs[] = {1, 2, 31, 32, 33, 129, 700};
    for (int round = 0; round < 1500; round++) run_reply(round % 50 ? PICK(vocabs) : 6001);
    CHECK(!bq_candidates_new(0));
    CHECK(bq_live_handles() == 0);
    return 0;
}
