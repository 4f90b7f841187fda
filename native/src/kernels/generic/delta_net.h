// Gated DeltaNet's convolution and recurrence. Per token, with decay a:
//
//     u = beta (v - a S'k);   out = a S'q + (q . k) u;   S = a S + k u'
//
// Value columns are independent, so a strip of them stays in L1 while all tokens pass. One sweep over the strip writes
// this token's update and reads the next token's two products.
#pragma once

#include "kernels/generic/rows.h"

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

// Applies token `next - 1` if `writes`, and returns the products for token `next` if `reads`.
BQ_INLINE strip_products sweep(const bq_delta_head *head, float *strip, int next, const vec *update, bool writes,
                               bool reads) {
    const int size = head->size;
    const float *written_key = head->keys + (next - writes) * head->pitch;
    const float *key = head->keys + (next - !reads) * head->pitch;
    const float *query = head->queries + (next - !reads) * head->pitch;
    const vec decay = vec_set(head->decays[next - writes]);
    strip_products products;
    BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) products.by_key[v] = products.by_query[v] = vec_set(0);
    for (int i = 0; i < size; i++, strip += BQ_DELTA_STRIP) {
        BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            vec state = vec_load(strip + v * BQ_LANES);
            // The first and last sweeps each fetch half of the strip that follows.
            if (writes != reads && v == 0)
                __builtin_prefetch(strip + size * BQ_DELTA_STRIP + (writes * size - i) * BQ_LANES, 1, 2);
            if (writes) {
                state = vec_fma(vec_set(written_key[i]), update[v], vec_mul(state, decay));
                vec_store(strip + v * BQ_LANES, state);
            }
            if (reads) {
                products.by_key[v] = vec_fma(state, vec_set(key[i]), products.by_key[v]);
                products.by_query[v] = vec_fma(state, vec_set(query[i]), products.by_query[v]);
            }
        }
    }
    return products;
}

static void delta_rule(const bq_delta_head *head) {
    for (int column = 0; column < head->size; column += BQ_DELTA_STRIP) {
        float *strip = head->state + column * head->size;
        strip_products products = sweep(head, strip, 0, NULL, false, true);
        for (int t = 0; t < head->tokens; t++) {
            vec update[STRIP_VECTORS], decay = vec_set(head->decays[t]);
            BQ_UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
                int at = column + v * BQ_LANES;
                vec error = vec_sub(vec_load(head->values + t * head->pitch + at), vec_mul(decay, products.by_key[v]));
                update[v] = vec_mul(vec_set(head->betas[t]), error);
                vec_store(head->out + t * head->out_pitch + at,
                          vec_fma(vec_set(head->overlaps[t]), update[v], vec_mul(decay, products.by_query[v])));
            }
            if (t + 1 < head->tokens)
                products = sweep(head, strip, t + 1, update, true, true);
            else
                sweep(head, strip, t + 1, update, true, false);
        }
    }
}
