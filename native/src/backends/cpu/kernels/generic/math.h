// Reductions and the exponential. Like all of this folder, it is compiled once per instruction set, over its `vec`.
#pragma once

#include <math.h>
#include <string.h>

BQ_INLINE float vec_sum(vec a) {
    BQ_UNROLL for (int distance = 8; distance; distance /= 2) a = vec_add(a, vec_swap(a, distance));
    return vec_first(a);
}

BQ_INLINE float vec_largest(vec a) {
    BQ_UNROLL for (int distance = 8; distance; distance /= 2) a = vec_max(a, vec_swap(a, distance));
    return vec_first(a);
}

BQ_INLINE vec vec_load_element(const void *x, bq_element type) {
    switch (type) {
    case BQ_ELEMENT_F32: return vec_load(x);
    case BQ_ELEMENT_F16: return vec_load_f16(x);
    case BQ_ELEMENT_BF16: return vec_load_bf16(x);
    default: return vec_load_i8(x);
    }
}

// The last n < BQ_LANES values of an array, padded with -infinity.
static inline vec vec_load_tail(const float *x, size_t n) {
    float padded[BQ_LANES];
    vec_store(padded, vec_set(-INFINITY));
    memcpy(padded, x, n * sizeof *x);
    return vec_load(padded);
}

// Within 1.1 units in the last place on [-64, 64]. Below that it is 0, which keeps slow subnormal numbers out of every
// later product; above, it stays at e^64.
BQ_INLINE vec vec_exp(vec x) {
    const vec biased_rounder = vec_set(BQ_ROUNDER + 127);
    vec clamped = vec_max(vec_set(-64), vec_min(vec_set(64), x));
    vec biased_twos = vec_fma(clamped, vec_set(0x1.715476p+0f), biased_rounder);
    vec twos = vec_sub(biased_twos, biased_rounder);
    vec rest = vec_fma(twos, vec_set(-0x1.7f7d1cp-20f), vec_fma(twos, vec_set(-0x1.62e4p-1f), clamped));
    vec series = vec_set(1.0f / 720);
    series = vec_fma(series, rest, vec_set(0.008363f)); // 1/120, nudged to absorb most of the next term
    series = vec_fma(series, rest, vec_set(1.0f / 24));
    series = vec_fma(series, rest, vec_set(0.1666655f));
    series = vec_fma(series, rest, vec_set(0.5f));
    series = vec_fma(series, rest, vec_set(1));
    series = vec_fma(series, rest, vec_set(1));
    return vec_zero_if_less(vec_mul(series, vec_low_bits_to_exponent(biased_twos)), x, vec_set(-64));
}

// numerator * sigmoid(x)
BQ_INLINE vec vec_times_sigmoid(vec numerator, vec x) {
    return vec_div(numerator, vec_add(vec_set(1), vec_exp(vec_sub(vec_set(0), x))));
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

static inline float exp_sum(float *out, const float *x, size_t n, float shift) {
    vec sum = vec_set(0);
    size_t i = 0;
    for (; i + BQ_LANES <= n; i += BQ_LANES) {
        vec terms = vec_exp(vec_sub(vec_load(x + i), vec_set(shift)));
        if (out) vec_store(out + i, terms);
        sum = vec_add(sum, terms);
    }
    if (i < n) {
        float tail[BQ_LANES];
        vec terms = vec_exp(vec_sub(vec_load_tail(x + i, n - i), vec_set(shift)));
        vec_store(tail, terms);
        if (out) memcpy(out + i, tail, (n - i) * sizeof *out);
        sum = vec_add(sum, terms);
    }
    return vec_sum(sum);
}
