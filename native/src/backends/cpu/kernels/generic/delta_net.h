// Gated DeltaNet's convolution and recurrence. Per token, with decay a:
//
//     u = beta (v - a S'k);   out = a S'q + (q . k) u;   S = a S + k u'
//
// Value columns are independent, so a strip of them stays in L1 while all tokens pass. One sweep over the strip writes
// this token's update and reads the next token's two products.
#pragma once

#include "backends/cpu/kernels/generic/rows.h"

enum { STRIP_VECTORS = BQ_DELTA_STRIP / BQ_LANES };

static void convolve(float *x, float *history, const float *weights, size_t pitch, int taps, int n) {
    EACH_VECTOR (i, n) {
        vec sum = vec_mul(vec_load(history + i), vec_load(weights + i));
        for (int tap = 1; tap < taps; tap++) {
            vec input = vec_load(tap < taps - 1 ? history + tap * pitch + i : x + i);
            sum = vec_fma(input, vec_load(weights + tap * pitch + i), sum);
            vec_store(history + (tap - 1) * pitch + i, input);
        }
        vec_store(x + i, vec_times_sigmoid(sum, sum));
    }
}

typedef struct {
    vec by_key[STRIP_VECTORS], by_query[STRIP_VECTORS];
} strip_products;

// One token's change to a strip.
typedef struct {
    const float *key;
    vec decay, update[STRIP_VECTORS];
} strip_change;

// Reads the strip at `from`. Applies `change` and stores the result at `to`, if `writes`. Returns the products for
// token `next`, if `reads`.
BQ_INLINE strip_products sweep(const bq_delta_head *head, float *to, const float *from, const strip_change *change,
                               int next, bool writes, bool reads) {
    const int size = head->size;
    const float *key = reads ? head->keys + next * head->pitch : NULL;
    const float *query = reads ? head->queries + next * head->pitch : NULL;
    strip_products products;
    BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) products.by_key[v] = products.by_query[v] = vec_set(0);
    for (int i = 0; i < size; i++, from += BQ_DELTA_STRIP, to += BQ_DELTA_STRIP) {
        // A sweep that only reads and one that only writes each fetch half of the strip that follows.
        if (writes != reads) __builtin_prefetch(from + size * BQ_DELTA_STRIP + (writes * size - i) * BQ_LANES, 1, 2);
        BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            vec state = vec_load(from + v * BQ_LANES);
            if (writes) {
                state = vec_fma(vec_set(change->key[i]), change->update[v], vec_mul(state, change->decay));
                vec_store(to + v * BQ_LANES, state);
            }
            if (reads) {
                products.by_key[v] = vec_fma(state, vec_set(key[i]), products.by_key[v]);
                products.by_query[v] = vec_fma(state, vec_set(query[i]), products.by_query[v]);
            }
        }
    }
    return products;
}

static void replay(const bq_delta_head *head, float *strip, int column) {
    for (int r = 0; r < head->replays; r++) {
        const bq_delta_change logged = bq_delta_change_at(head->log, head->size, r);
        strip_change change = {.key = logged.key, .decay = vec_set(*logged.decay)};
        BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) change.update[v] =
            vec_load(logged.update + column + v * BQ_LANES);
        sweep(head, strip, strip, &change, 0, true, false);
    }
}

static void run_tokens(const bq_delta_head *head, float *strip, int column) {
    const int certain = head->tokens - head->drafts;
    strip_products products = sweep(head, strip, strip, NULL, 0, false, true);
    for (int t = 0; t < head->tokens; t++) {
        strip_change change = {.key = head->keys + t * head->pitch, .decay = vec_set(head->decays[t])};
        BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            const int at = column + v * BQ_LANES;
            vec error =
                vec_sub(vec_load(head->values + t * head->pitch + at), vec_mul(change.decay, products.by_key[v]));
            change.update[v] = vec_mul(vec_set(head->betas[t]), error);
            vec_store(head->out + t * head->out_pitch + at, vec_fma(vec_set(head->overlaps[t]), change.update[v],
                                                                    vec_mul(change.decay, products.by_query[v])));
            if (t >= certain)
                vec_store(bq_delta_change_at(head->log, head->size, t - certain).update + at, change.update[v]);
        }
        float *to = t < certain ? strip : head->spare;
        if (t + 1 < head->tokens)
            products = sweep(head, to, strip, &change, t + 1, true, true);
        else if (t < certain)
            sweep(head, to, strip, &change, 0, true, false);
        strip = to;
    }
}

static void delta_rule(const bq_delta_head *head) {
    for (int column = 0; column < head->size; column += BQ_DELTA_STRIP) {
        replay(head, head->state + column * head->size, column);
        if (head->tokens) run_tokens(head, head->state + column * head->size, column);
    }
}
