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

#define EACH_OF(v, count) BQ_UNROLL for (int v = 0; v < (count); v++)

// An exponential is one long chain of FMAs. So many of them in step keep the multipliers busy, and fit the registers.
enum { EXP_VECTORS = VEC_ACCUMULATORS > 8 ? 4 : 2 };

// Within 1.1 units in the last place on [-64, 64]. Below that it is 0, which keeps slow subnormal numbers out of every
// later product; above, it stays at e^64.
BQ_INLINE void vec_exp_each(vec *x, int count) {
    // The second is 1/120, nudged to absorb most of the term that is left out.
    static const float coefficients[] = {1.0f / 720, 0.008363f, 1.0f / 24, 0.1666655f, 0.5f, 1, 1};
    const vec biased_rounder = vec_set(BQ_ROUNDER + 127);
    vec rest[EXP_VECTORS], power[EXP_VECTORS], series[EXP_VECTORS];
    EACH_OF (v, count) {
        const vec clamped = vec_max(vec_set(-64), vec_min(vec_set(64), x[v]));
        const vec biased_twos = vec_fma(clamped, vec_set(0x1.715476p+0f), biased_rounder);
        const vec twos = vec_sub(biased_twos, biased_rounder);
        rest[v] = vec_fma(twos, vec_set(-0x1.7f7d1cp-20f), vec_fma(twos, vec_set(-0x1.62e4p-1f), clamped));
        power[v] = vec_zero_if_less(vec_low_bits_to_exponent(biased_twos), x[v], vec_set(-64));
        series[v] = vec_set(coefficients[0]);
    }
    BQ_UNROLL for (size_t i = 1; i < sizeof coefficients / sizeof *coefficients; i++) {
        EACH_OF (v, count) series[v] = vec_in_turn(vec_fma(series[v], rest[v], vec_set(coefficients[i])));
    }
    EACH_OF (v, count) x[v] = vec_mul(series[v], power[v]);
}

BQ_INLINE vec vec_exp(vec x) {
    vec_exp_each(&x, 1);
    return x;
}

// numerator * sigmoid(x)
BQ_INLINE vec vec_times_sigmoid(vec numerator, vec x) {
    return vec_div(numerator, vec_add(vec_set(1), vec_exp(vec_sub(vec_set(0), x))));
}
