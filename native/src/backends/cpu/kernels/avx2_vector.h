// The operations of scalar_vector.h, on a pair of 256-bit registers.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/specialize.h"
#include "backends/cpu/kernels/x86.h"
#include "core/numbers.h"

typedef struct {
    __m256 low, high;
} vec;

// Not 6: three rows of two vectors would leave too few registers for the operands.
enum { VEC_ACCUMULATORS = 5 };

void bq_avx2_float_tile(const bq_float_tile *tile);

#define BOTH_HALVES(operation)                                                                                         \
    return (vec) { operation(a.low, b.low), operation(a.high, b.high) }

BQ_INLINE __m256 half_from_f16(const uint8_t *x) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)x)); }

BQ_INLINE __m256 half_from_bf16(const uint8_t *x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)x)), 16));
}

BQ_INLINE __m256 half_from_i8(const uint8_t *x) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)x)));
}

BQ_INLINE __m256 half_to_exponent(__m256 a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}

BQ_INLINE vec vec_set(float x) { return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
BQ_INLINE vec vec_load(const float *x) { return (vec){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
BQ_INLINE vec vec_load_f16(const uint8_t *x) { return (vec){half_from_f16(x), half_from_f16(x + 16)}; }
BQ_INLINE vec vec_load_bf16(const uint8_t *x) { return (vec){half_from_bf16(x), half_from_bf16(x + 16)}; }
BQ_INLINE vec vec_load_i8(const uint8_t *x) { return (vec){half_from_i8(x), half_from_i8(x + 8)}; }
BQ_INLINE void vec_store(float *out, vec a) { _mm256_storeu_ps(out, a.low), _mm256_storeu_ps(out + 8, a.high); }
BQ_INLINE float vec_first(vec a) { return _mm_cvtss_f32(_mm256_castps256_ps128(a.low)); }

BQ_INLINE void vec_store_low_bytes(uint8_t *out, vec a) {
    __m256i byte = _mm256_set1_epi32(0xFF);
    __m256i words = _mm256_packus_epi32(_mm256_and_si256(_mm256_castps_si256(a.low), byte),
                                        _mm256_and_si256(_mm256_castps_si256(a.high), byte));
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128((void *)out, _mm_shuffle_epi32(bytes, 0xD8)); // packing works within 128 bits; undo its order
}

BQ_INLINE vec vec_add(vec a, vec b) { BOTH_HALVES(_mm256_add_ps); }
BQ_INLINE vec vec_sub(vec a, vec b) { BOTH_HALVES(_mm256_sub_ps); }
BQ_INLINE vec vec_mul(vec a, vec b) { BOTH_HALVES(_mm256_mul_ps); }
BQ_INLINE vec vec_div(vec a, vec b) { BOTH_HALVES(_mm256_div_ps); }
BQ_INLINE vec vec_max(vec a, vec b) { BOTH_HALVES(_mm256_max_ps); }
BQ_INLINE vec vec_min(vec a, vec b) { BOTH_HALVES(_mm256_min_ps); }

BQ_INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

BQ_INLINE vec vec_abs(vec b) {
    vec a = vec_set(-0.0f);
    BOTH_HALVES(_mm256_andnot_ps);
}

BQ_INLINE vec vec_in_turn(vec a) {
    BQ_KEEP("+x", a.low);
    BQ_KEEP("+x", a.high);
    return a;
}

BQ_INLINE vec vec_zero_if_less(vec value, vec a, vec b) {
    return (vec){_mm256_andnot_ps(_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), value.low),
                 _mm256_andnot_ps(_mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ), value.high)};
}

BQ_INLINE vec vec_low_bits_to_exponent(vec a) { return (vec){half_to_exponent(a.low), half_to_exponent(a.high)}; }

BQ_INLINE vec vec_swap(vec a, int distance) {
    switch (distance) {
    case 1: return (vec){_mm256_permute_ps(a.low, 0xB1), _mm256_permute_ps(a.high, 0xB1)};
    case 2: return (vec){_mm256_permute_ps(a.low, 0x4E), _mm256_permute_ps(a.high, 0x4E)};
    case 4: return (vec){_mm256_permute2f128_ps(a.low, a.low, 1), _mm256_permute2f128_ps(a.high, a.high, 1)};
    default: return (vec){a.high, a.low};
    }
}

// ---- For generic/codes.h ----

typedef uint32_t words __attribute__((vector_size(32)));

BQ_INLINE vec vec_from_words(const words *parts) {
    return (vec){_mm256_castsi256_ps((__m256i)parts[0]), _mm256_castsi256_ps((__m256i)parts[1])};
}

BQ_INLINE words words_look_up(const uint8_t *table, words nibbles) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                      (__m256i)nibbles);
}

BQ_INLINE words words_first_trits(words fractions) {
    __m256i from_one = _mm256_cmpgt_epi8((__m256i)fractions, _mm256_set1_epi8(-43));
    __m256i two = _mm256_cmpgt_epi8((__m256i)fractions, _mm256_set1_epi8(42));
    return (words)_mm256_abs_epi8(_mm256_add_epi8(from_one, two));
}

// ---- For x86_look_up.h ----

// Three instructions for each dot product would cost more than the loads that they save.
enum { DOT_BYTES = 0 };

// Adds the products of four codes below 128 and four signed inputs, in each lane.
BQ_INLINE words dot_quads(words sums, words codes, words inputs) {
    return sums + (words)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs), _mm256_set1_epi16(1));
}

typedef uint16_t shorts __attribute__((vector_size(32), may_alias));

BQ_INLINE shorts shorts_from_bytes(__m128i first, __m128i last BQ_UNUSED) {
    return (shorts)_mm256_cvtepi8_epi16(first);
}

// Part of the even lanes followed by the odd ones.
BQ_INLINE vec vec_from_shorts(shorts sums, int part BQ_UNUSED) {
    return (vec){_mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi32(1))),
                 _mm256_cvtepi32_ps(_mm256_srai_epi32((__m256i)sums, 16))};
}
