#include "sampler/candidates.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/kernels.h"
#include "core/handle.h"
#include "core/portable_math.h"

// A run that one vectorised maximum can dismiss.
enum { SKIP_BLOCK = 128 };
// A run that is summed in single precision. A longer one would lose the many small terms of a large vocabulary.
enum { SUM_BLOCK = 512 };

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

bq_candidates *bq_candidates_new(int32_t vocab_size) {
    if (vocab_size < 1 || vocab_size > 1 << 30) {
        bq_fail("cannot sample from %d tokens", vocab_size);
        return NULL;
    }
    size_t n = (size_t)vocab_size;
    bq_candidates *c = bq_handle_new(sizeof *c + 3 * n * sizeof(float) + 4 * n * sizeof(int32_t));
    if (!c) return NULL;
    c->vocab_size = c->count = vocab_size;
    c->logits = (float *)(c + 1);
    c->weights = c->logits + n;
    c->scores = c->weights + n;
    c->ids = c->all_ids = (int32_t *)(c->scores + n);
    c->kept_ids = c->all_ids + n;
    c->undecided = c->kept_ids + n;
    c->per_token = c->undecided + n;
    for (int32_t id = 0; id < vocab_size; id++) c->all_ids[id] = id;
    return c;
}

void bq_candidates_free(bq_candidates *c) { bq_handle_free(c); }

bool bq_candidates_load(bq_candidates *c, const float *restrict logits) {
    const int32_t count = c->count = c->vocab_size;
    c->ids = c->all_ids;
    float *restrict copy = c->logits;
    int32_t in_range = 0;
    for (int32_t id = 0; id < count; id++) {
        copy[id] = logits[id];
        in_range += fabsf(logits[id]) <= BQ_LOGIT_LIMIT;
    }
    return in_range == count || bq_fail("the model gave logits that are not finite numbers");
}

void bq_candidates_store(const bq_candidates *c, float *logits) {
    for (int32_t id = 0; id < c->vocab_size; id++) logits[id] = -INFINITY;
    for (int32_t i = 0; i < c->count; i++) logits[c->ids[i]] = c->logits[i];
}

const int32_t *bq_find_id(const int32_t *ids, int32_t count, int32_t id) {
    for (int32_t low = 0, high = count; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (ids[middle] == id) return ids + middle;
        if (ids[middle] < id) low = middle + 1;
        if (ids[middle] > id) high = middle;
    }
    return NULL;
}

float *bq_candidate_logit(bq_candidates *c, int32_t token) {
    if (token < 0 || token >= c->vocab_size) return NULL;
    const int32_t *id = c->count == c->vocab_size ? c->ids + token : bq_find_id(c->ids, c->count, token);
    return id && c->logits[id - c->ids] > -INFINITY ? c->logits + (id - c->ids) : NULL;
}

float bq_candidates_max(const bq_candidates *c) { return bq_kernels()->max(c->logits, c->count); }

double bq_candidates_weigh(const bq_candidates *c, float max, float *weights) {
    double total = 0;
    for (int32_t start = 0; start < c->count; start += SUM_BLOCK) {
        int32_t length = smaller(SUM_BLOCK, c->count - start);
        total += bq_kernels()->exp_sum(weights ? weights + start : NULL, c->logits + start, length, max);
    }
    return total;
}

// The start of the next block, from `start` on, that holds a logit of `floor` or more.
static int32_t skip_below(const bq_candidates *c, int32_t start, float floor) {
    while (start < c->count && bq_kernels()->max(c->logits + start, smaller(SKIP_BLOCK, c->count - start)) < floor)
        start += SKIP_BLOCK;
    return start;
}

void bq_keep_from(bq_candidates *c, double floor) {
    const float least = floor > -FLT_MAX ? (float)floor : -FLT_MAX;
    int32_t kept = 0;
    for (int32_t start = 0; (start = skip_below(c, start, least)) < c->count; start += SKIP_BLOCK) {
        for (int32_t i = start, end = smaller(start + SKIP_BLOCK, c->count); i < end; i++) {
            float logit = c->logits[i];
            c->logits[kept] = logit;
            c->kept_ids[kept] = c->ids[i];
            kept += logit >= least;
        }
    }
    c->ids = c->kept_ids;
    c->count = kept;
}

// An integer that orders as the score does, with both zeros alike.
static uint32_t rank_key(float score) {
    score += 0.0f;
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits ^ (bits >> 31 ? UINT32_MAX : 1u << 31);
}

// The index of the last one taken when going down the scores until the weights reach `target`. This is a radix
// selection: each byte of the key narrows down those that may be it, in linear time whatever the scores are.
static int32_t find_last_taken(const float *scores, const float *weights, int32_t count, double target,
                               int32_t *undecided) {
    for (int32_t i = 0; i < count; i++) undecided[i] = i;
    double taken = 0;
    for (int shift = 24; shift >= 0 && count > 1; shift -= 8) {
        double mass[256] = {0};
        uint32_t lowest = 255, byte = 0;
        for (int32_t i = 0; i < count; i++) {
            uint32_t own = rank_key(scores[undecided[i]]) >> shift & 255;
            mass[own] += weights ? weights[undecided[i]] : 1;
            if (own < lowest) lowest = own;
            if (own > byte) byte = own;
        }
        while (byte > lowest && taken + mass[byte] < target) taken += mass[byte--];
        int32_t kept = 0;
        for (int32_t i = 0; i < count; i++) {
            int32_t index = undecided[kept] = undecided[i];
            kept += (rank_key(scores[index]) >> shift & 255) == byte;
        }
        count = kept;
    }
    int32_t tie = 0;
    while (tie < count - 1 && (taken += weights ? weights[undecided[tie]] : 1) < target) tie++;
    return undecided[tie];
}

void bq_keep_until(bq_candidates *c, const float *scores, const float *weights, double target, int32_t min_keep) {
    int32_t last = find_last_taken(scores, weights, c->count, target, c->undecided);
    if (min_keep > 1) {
        const int32_t needed = find_last_taken(scores, NULL, c->count, min_keep, c->undecided);
        if (scores[needed] < scores[last] || (scores[needed] == scores[last] && needed > last)) last = needed;
    }
    const float least = scores[last];
    int32_t kept = 0;
    for (int32_t i = 0; i < c->count; i++) {
        bool keep = (scores[i] > least) | ((scores[i] == least) & (i <= last));
        c->logits[kept] = c->logits[i];
        c->kept_ids[kept] = c->ids[i];
        kept += keep;
    }
    c->ids = c->kept_ids;
    c->count = kept;
}

// A logit that the `count` likeliest all reach and few others do: the count-th largest of the maxima of many blocks.
static float likeliest_floor(bq_candidates *c, int32_t count) {
    const int32_t block = c->count / count / 8 / 16 * 16;
    if (block == 0) return -INFINITY;
    const int32_t blocks = c->count / block;
    for (int32_t b = 0; b < blocks; b++) c->scores[b] = bq_kernels()->max(c->logits + b * block, block);
    return c->scores[find_last_taken(c->scores, NULL, blocks, count, c->undecided)];
}

void bq_keep_likeliest(bq_candidates *c, int32_t count) {
    if (count >= c->count) return;
    bq_keep_from(c, likeliest_floor(c, count));
    if (count < c->count) bq_keep_until(c, c->logits, NULL, count, 0);
}

int32_t bq_list_likeliest(bq_candidates *c, bq_token_value *top, int32_t count) {
    if (count < 1) return 0;
    const float floor = fmaxf(likeliest_floor(c, count), -FLT_MAX);
    int32_t listed = 0;
    for (int32_t start = 0; (start = skip_below(c, start, floor)) < c->count; start += SKIP_BLOCK) {
        for (int32_t i = start, end = smaller(start + SKIP_BLOCK, c->count); i < end; i++) {
            float logit = c->logits[i];
            if (logit < floor || (listed == count && logit <= top[count - 1].value)) continue;
            int32_t place = listed < count ? listed++ : count - 1;
            for (; place > 0 && top[place - 1].value < logit; place--) top[place] = top[place - 1];
            top[place] = (bq_token_value){c->ids[i], logit};
        }
    }
    return listed;
}

int32_t bq_candidates_logprobs(bq_candidates *c, bq_token_value *chosen, bq_token_value *top, int32_t count) {
    const float *logit = bq_candidate_logit(c, chosen->token);
    const double max = bq_candidates_max(c), log_total = bq_log(bq_candidates_weigh(c, (float)max, NULL));
    chosen->value = bq_saturate((logit ? *logit : -INFINITY) - max - log_total);
    count = bq_list_likeliest(c, top, count);
    for (int32_t i = 0; i < count; i++) top[i].value = bq_saturate(top[i].value - max - log_total);
    return count;
}
