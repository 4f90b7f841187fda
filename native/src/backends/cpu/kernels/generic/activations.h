// Activations, and the LayerNorm.
#pragma once

#include "backends/cpu/kernels/generic/rows.h"

// x P(X < x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2. The erfc is Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
BQ_INLINE vec vec_gelu(vec x) {
    const vec size = vec_abs(x), t = vec_div(vec_set(1), vec_fma(size, vec_set(0.3275911f * 0.70710678f), vec_set(1)));
    vec series = vec_fma(vec_set(-1.061405429f / 2), t, vec_set(1.453152027f / 2));
    series = vec_fma(series, t, vec_set(-1.421413741f / 2));
    series = vec_fma(series, t, vec_set(0.284496736f / 2));
    series = vec_fma(series, t, vec_set(-0.254829592f / 2));
    const vec bell = vec_exp(vec_mul(vec_mul(x, x), vec_set(-0.5f)));
    return vec_fma(vec_mul(vec_mul(series, t), size), bell, vec_max(vec_set(0), x));
}

// x times the activation of g.
BQ_INLINE vec vec_activate(vec x, vec g, bq_activation activation) {
    switch (activation) {
    case BQ_SILU: return vec_times_sigmoid(vec_mul(x, g), g);
    case BQ_GELU: return vec_mul(x, vec_gelu(g));
    case BQ_GELU_TANH: // (1 + tanh y) / 2 is the sigmoid of 2y
        return vec_times_sigmoid(
            vec_mul(x, g), vec_mul(g, vec_fma(vec_mul(g, g), vec_set(1.59576912f * 0.044715f), vec_set(1.59576912f))));
    case BQ_CLAMPED_SWIGLU:
        g = vec_min(vec_set(7), g);
        x = vec_add(vec_max(vec_set(-7), vec_min(vec_set(7), x)), vec_set(1));
        return vec_times_sigmoid(vec_mul(x, g), vec_mul(g, vec_set(1.702f)));
    case BQ_TANH: return vec_mul(x, vec_sub(vec_times_sigmoid(vec_set(2), vec_add(g, g)), vec_set(1)));
    default: return vec_mul(x, g);
    }
}

BQ_INLINE vec vec_load_biased(const float *x, const float *bias, int i) {
    return bias ? vec_add(vec_load(x + i), vec_load(bias + i)) : vec_load(x + i);
}

BQ_INLINE void activate_as(float *out, bq_biased x, bq_biased gate, int n, bq_activation activation) {
    if (gate.values)
        EACH_VECTOR (i, n)
            vec_store(out + i, vec_activate(vec_load_biased(x.values, x.bias, i),
                                            vec_load_biased(gate.values, gate.bias, i), activation));
    else
        EACH_VECTOR (i, n)
            vec_store(out + i, vec_activate(vec_set(1), vec_load_biased(x.values, x.bias, i), activation));
}

static void activate(float *out, bq_biased x, bq_biased gate, bq_activation activation, int n) {
    switch (activation) {
    case BQ_SILU: activate_as(out, x, gate, n, BQ_SILU); break;
    case BQ_GELU: activate_as(out, x, gate, n, BQ_GELU); break;
    case BQ_GELU_TANH: activate_as(out, x, gate, n, BQ_GELU_TANH); break;
    case BQ_CLAMPED_SWIGLU: activate_as(out, x, gate, n, BQ_CLAMPED_SWIGLU); break;
    case BQ_TANH: activate_as(out, x, gate, n, BQ_TANH); break;
    default: activate_as(out, x, gate, n, BQ_IDENTITY);
    }
}

static void layer_norm(float *out, const float *x, const float *weights, const float *bias, float epsilon, int n) {
    vec sum = vec_set(0);
    EACH_VECTOR (i, n) sum = vec_add(sum, vec_load(x + i));
    const vec mean = vec_set(vec_sum(sum) / (float)n);
    EACH_VECTOR (i, n) vec_store(out + i, vec_sub(vec_load(x + i), mean));
    const vec factor = vec_set(1 / sqrtf(dot(out, out, n) / (float)n + epsilon));
    EACH_VECTOR (i, n)
        vec_store(out + i, vec_fma(vec_mul(vec_load(out + i), factor), vec_load(weights + i), vec_load(bias + i)));
}
