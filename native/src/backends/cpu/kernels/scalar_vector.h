// A vector of 16 floats, in plain C. This file defines what each operation means; its SIMD twins give the same bits.
#pragma once

#include <math.h>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/specialize.h"
#include "core/numbers.h"

typedef struct {
    float lane[BQ_LANES];
} vec;

// How many vectors a float tile may keep in registers.
enum { VEC_ACCUMULATORS = 6 };

#define LANEWISE(expression)                                                                                           \
    vec result;                                                                                                        \
    for (int i = 0; i < BQ_LANES; i++) result.lane[i] = (expression);                                                  \
    return result

static inline vec vec_set(float x) { LANEWISE(x); }
static inline vec vec_load(const float *x) { LANEWISE(x[i]); }
static inline vec vec_load_f16(const void *x) { LANEWISE(bq_from_f16(((const uint16_t *)x)[i])); }
static inline vec vec_load_bf16(const void *x) { LANEWISE(bq_from_bf16(((const uint16_t *)x)[i])); }
static inline vec vec_load_i8(const void *x) { LANEWISE(((const int8_t *)x)[i]); }
static inline void vec_store(float *out, vec a) { memcpy(out, a.lane, sizeof a.lane); }
static inline float vec_first(vec a) { return a.lane[0]; }

static inline void vec_store_low_bytes(uint8_t *out, vec a) {
    for (int i = 0; i < BQ_LANES; i++) out[i] = (uint8_t)bq_float_bits(a.lane[i]);
}

static inline vec vec_add(vec a, vec b) { LANEWISE(a.lane[i] + b.lane[i]); }
static inline vec vec_sub(vec a, vec b) { LANEWISE(a.lane[i] - b.lane[i]); }
static inline vec vec_mul(vec a, vec b) { LANEWISE(a.lane[i] * b.lane[i]); }
static inline vec vec_div(vec a, vec b) { LANEWISE(a.lane[i] / b.lane[i]); }
static inline vec vec_fma(vec a, vec b, vec c) { LANEWISE(fmaf(a.lane[i], b.lane[i], c.lane[i])); }
static inline vec vec_abs(vec a) { LANEWISE(fabsf(a.lane[i])); }

// Both give b if either is NaN.
static inline vec vec_max(vec a, vec b) { LANEWISE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
static inline vec vec_min(vec a, vec b) { LANEWISE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }

// Where the compiler would put off computing a value, this has it done here.
static inline vec vec_in_turn(vec a) { return a; }

static inline vec vec_zero_if_less(vec value, vec a, vec b) { LANEWISE(a.lane[i] < b.lane[i] ? 0 : value.lane[i]); }

// Moves each lane's low bits into the exponent field.
static inline vec vec_low_bits_to_exponent(vec a) { LANEWISE(bq_float_from_bits(bq_float_bits(a.lane[i]) << 23)); }

// `distance` is 1, 2, 4 or 8.
static inline vec vec_swap(vec a, int distance) { LANEWISE(a.lane[i ^ distance]); }
