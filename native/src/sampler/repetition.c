#include "sampler/repetition.h"

#include <math.h>
#include <string.h>

#include "core/portable_math.h"

// The natural logarithm of the largest float, which bounds DRY's exponent.
static const double LOG_FLOAT_MAX = 88.7228391;

static int32_t window_length(const bq_history *history, int32_t last_n) {
    return last_n < 0 || last_n > history->length ? history->length : last_n;
}

// The breaker that starts last wins, and of those the longest.
static void note_breaker(bq_history *history, int32_t start, int32_t end) {
    if (start > history->breaker_start || (start == history->breaker_start && end > history->breaker_end))
        history->breaker_start = start, history->breaker_end = end;
}

static bool ends_with_tail(const int32_t *tokens, int32_t end, const bq_dry_tail *tail) {
    const int32_t start = end - tail->length;
    return start > 0 && tokens[start] == tail->tokens[0] &&
           !memcmp(tokens + start, tail->tokens, (size_t)tail->length * sizeof *tokens) &&
           bq_find_id(tail->heads, tail->head_count, tokens[start - 1]);
}

void bq_history_append(bq_history *history, const bq_sampler_settings *settings, const int32_t *tokens, int32_t count) {
    const int32_t old_length = history->length;
    for (int32_t i = 0; i < count; i++) history->tokens[history->length++] = tokens[i];
    for (int32_t end = history->length; end > old_length && end > history->breaker_start; end--) {
        if (settings->dry_breaks && settings->dry_breaks[history->tokens[end - 1]]) note_breaker(history, end - 1, end);
        for (int32_t t = 0; t < settings->dry_tail_count; t++) {
            const bq_dry_tail *tail = &settings->dry_tails[t];
            if (ends_with_tail(history->tokens, end, tail)) note_breaker(history, end - tail->length - 1, end);
        }
    }
}

void bq_penalties(bq_candidates *c, const bq_history *history, const bq_sampler_settings *settings) {
    if (settings->repeat_penalty == 1 && settings->presence_penalty == 0 && settings->frequency_penalty == 0) return;
    const int32_t n = window_length(history, settings->repeat_last_n), *window = history->tokens + history->length - n;
    int32_t *uses = c->per_token;
    for (int32_t i = 0; i < n; i++) uses[window[i]]++;
    for (int32_t i = 0; i < n; i++) {
        const int32_t token = window[i];
        float *logit = uses[token] ? bq_candidate_logit(c, token) : NULL;
        if (logit) {
            double scaled = *logit > 0 ? *logit / settings->repeat_penalty : *logit * settings->repeat_penalty;
            *logit = bq_saturate(scaled - uses[token] * settings->frequency_penalty - settings->presence_penalty);
        }
        uses[token] = 0;
    }
}

// matches[back], for back in 1..n-1, is how many tokens agree going backwards from newest[-back] and from newest[0].
// This is the Z-function of the reversed window.
static void match_suffixes(int32_t *matches, const int32_t *newest, int32_t n) {
    for (int32_t back = 1, known_from = 0, known_to = 0; back < n; back++) {
        int32_t length = 0;
        if (back < known_to) {
            length = matches[back - known_from];
            if (length > known_to - back) length = known_to - back;
        }
        while (back + length < n && newest[-length] == newest[-back - length]) length++;
        if (length && back + length > known_to) known_from = back, known_to = back + length;
        matches[back] = length;
    }
}

void bq_dry(bq_candidates *c, bq_history *history, const bq_sampler_settings *settings) {
    const int32_t n = window_length(history, settings->dry_penalty_last_n), allowed = settings->dry_allowed_length;
    if (settings->dry_multiplier == 0 || settings->dry_base < 1 || n <= allowed) return;
    const bool broken = history->breaker_end > 0 && history->breaker_start >= history->length - n;
    const int32_t cap = broken ? history->length - history->breaker_end : n;
    if (cap < allowed) return;

    const int32_t *newest = history->tokens + history->length - 1, *matches = history->matches;
    match_suffixes(history->matches, newest, n);
    // One more than the longest run that each token would extend, so that 0 can mean none.
    int32_t *longest = c->per_token;
    for (int32_t back = 1; back < n; back++) {
        if (matches[back] < allowed) continue;
        const int32_t token = newest[1 - back], length = matches[back] < cap ? matches[back] : cap;
        if (length >= longest[token]) longest[token] = length + 1;
    }

    const double log_base = bq_log(settings->dry_base);
    const double max_exponent = settings->dry_base > 1.000001 ? trunc(LOG_FLOAT_MAX / log_base) : INFINITY;
    for (int32_t back = 1; back < n; back++) {
        const int32_t token = newest[1 - back];
        if (matches[back] < allowed || !longest[token]) continue;
        const double exponent = fmin(longest[token] - 1 - allowed, max_exponent);
        longest[token] = 0;
        float *logit = settings->dry_breaks && settings->dry_breaks[token] ? NULL : bq_candidate_logit(c, token);
        if (logit) *logit = bq_saturate(*logit - settings->dry_multiplier * bq_exp(exponent * log_base));
    }
}
