// The parts of a softmax: a row's largest value, and the exponentials below it.
#pragma once

#include "backends/cpu/kernels/generic/math.h"

// The last n < BQ_LANES values of an array, padded with -infinity.
static inline vec vec_load_tail(const float *x, size_t n) {
    float padded[BQ_LANES];
    vec_store(padded, vec_set(-INFINITY));
    memcpy(padded, x, n * sizeof *x);
    return vec_load(padded);
}

static inline float max(const float *x, size_t n) {
    vec even = vec_set(-INFINITY), odd = even;
    size_t i = 0;
    for (; i + 2 * BQ_LANES <= n; i += 2 * BQ_LANES) {
        even = vec_max(vec_load(x + i), even);
        odd = vec_max(vec_load(x + i + BQ_LANES), odd);
    }
    if (i + BQ_LANES <= n) even = vec_max(vec_load(x + i), even), i += BQ_LANES;
    if (i < n) odd = vec_max(vec_load_tail(x + i, n - i), odd);
    return vec_largest(vec_max(even, odd));
}

typedef struct {
    float *out; // the terms, times their factors if there are any; may be NULL
    const float *x, *factors;
    vec shift;
} exp_row;

BQ_INLINE vec add_terms(vec sum, exp_row row, size_t at, int count) {
    vec terms[EXP_VECTORS];
    EACH_OF (v, count) terms[v] = vec_sub(vec_load(row.x + at + v * BQ_LANES), row.shift);
    vec_exp_each(terms, count);
    EACH_OF (v, count) {
        const size_t i = at + v * BQ_LANES;
        if (row.out) vec_store(row.out + i, row.factors ? vec_mul(terms[v], vec_load(row.factors + i)) : terms[v]);
        sum = vec_add(sum, terms[v]);
    }
    return sum;
}

BQ_INLINE float sum_terms(exp_row row, size_t n) {
    vec sum = vec_set(0);
    size_t i = 0;
    for (; i + EXP_VECTORS * BQ_LANES <= n; i += EXP_VECTORS * BQ_LANES) sum = add_terms(sum, row, i, EXP_VECTORS);
    for (; i + BQ_LANES <= n; i += BQ_LANES) sum = add_terms(sum, row, i, 1);
    if (i < n) {
        float tail[BQ_LANES];
        vec_store(tail, vec_load_tail(row.x + i, n - i));
        sum = add_terms(sum, (exp_row){tail, tail, row.factors ? row.factors + i : NULL, row.shift}, 0, 1);
        if (row.out) memcpy(row.out + i, tail, (n - i) * sizeof *tail);
    }
    return vec_sum(sum);
}

static float exp_sum(float *out, const float *x, size_t n, float shift) {
    return sum_terms((exp_row){out, x, NULL, vec_set(shift)}, n);
}

// All maxima come first, so that no row's exponentials wait for a reduction.
static void weigh(const bq_score_rows *rows) {
    for (int r = 0; r < rows->count; r++) rows->largest[r] = max(rows->scores + r * rows->pitch, rows->visible[r]);
    for (int r = 0; r < rows->count; r++) {
        float *scores = rows->scores + r * rows->pitch;
        const int visible = rows->visible[r];
        rows->sums[r] = sum_terms((exp_row){scores, scores, rows->factors, vec_set(rows->largest[r])}, visible);
        if (visible < rows->length) memset(scores + visible, 0, (rows->length - visible) * sizeof *scores);
    }
}
