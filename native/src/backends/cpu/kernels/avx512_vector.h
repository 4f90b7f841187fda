// The operations of scalar_vector.h, on one 512-bit register.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/specialize.h"
#include "backends/cpu/kernels/x86.h"
#include "core/numbers.h"

typedef __m512 vec;

enum { VEC_ACCUMULATORS = 24 };

BQ_INLINE vec vec_set(float x) { return _mm512_set1_ps(x); }
BQ_INLINE vec vec_load(const float *x) { return _mm512_loadu_ps(x); }
BQ_INLINE vec vec_load_f16(const void *x) { return _mm512_cvtph_ps(_mm256_loadu_si256(x)); }
BQ_INLINE vec vec_load_i8(const void *x) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(x))); }
BQ_INLINE void vec_store(float *out, vec a) { _mm512_storeu_ps(out, a); }
BQ_INLINE float vec_first(vec a) { return _mm_cvtss_f32(_mm512_castps512_ps128(a)); }

BQ_INLINE vec vec_load_bf16(const void *x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(x)), 16));
}

BQ_INLINE void vec_store_low_bytes(uint8_t *out, vec a) {
    _mm_storeu_si128((void *)out, _mm512_cvtepi32_epi8(_mm512_castps_si512(a)));
}

BQ_INLINE vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
BQ_INLINE vec vec_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
BQ_INLINE vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
BQ_INLINE vec vec_div(vec a, vec b) { return _mm512_div_ps(a, b); }
BQ_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
BQ_INLINE vec vec_abs(vec a) { return _mm512_abs_ps(a); }
BQ_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
BQ_INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }

BQ_INLINE vec vec_in_turn(vec a) {
    BQ_KEEP("+v", a);
    return a;
}

BQ_INLINE vec vec_zero_if_less(vec value, vec a, vec b) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), value);
}

BQ_INLINE vec vec_low_bits_to_exponent(vec a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}

BQ_INLINE vec vec_swap(vec a, int distance) {
    switch (distance) {
    case 1: return _mm512_shuffle_ps(a, a, 0xB1);
    case 2: return _mm512_shuffle_ps(a, a, 0x4E);
    case 4: return _mm512_shuffle_f32x4(a, a, 0xB1);
    default: return _mm512_shuffle_f32x4(a, a, 0x4E);
    }
}

// ---- For generic/codes.h ----

typedef uint32_t words __attribute__((vector_size(64)));

BQ_INLINE vec vec_from_words(const words *parts) { return _mm512_castsi512_ps((__m512i)parts[0]); }

BQ_INLINE words words_look_up(const uint8_t *table, words nibbles) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)nibbles);
}

BQ_INLINE words words_first_trits(words fractions) {
    __mmask64 from_one = _mm512_cmpgt_epi8_mask((__m512i)fractions, _mm512_set1_epi8(-43));
    __mmask64 two = _mm512_cmpgt_epi8_mask((__m512i)fractions, _mm512_set1_epi8(42));
    return (words)_mm512_mask_mov_epi8(_mm512_maskz_mov_epi8(from_one, _mm512_set1_epi8(1)), two, _mm512_set1_epi8(2));
}

// ---- For x86_look_up.h ----

enum { DOT_BYTES = 4 };

// Adds the products of four unsigned codes and four signed inputs, in each lane.
BQ_INLINE words dot_quads(words sums, words codes, words inputs) {
#ifdef BQ_SIMDE
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#else
    // With the intrinsic, GCC copies each accumulator to another register and back around every instruction.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
    return sums;
#endif
}

typedef uint16_t shorts __attribute__((vector_size(64), may_alias));

BQ_INLINE shorts shorts_from_bytes(__m128i first, __m128i last) {
    return (shorts)_mm512_cvtepi8_epi16(_mm256_set_m128i(last, first));
}

// Part of the even lanes followed by the odd ones.
BQ_INLINE vec vec_from_shorts(shorts sums, int part) {
    typedef int32_t signed_words __attribute__((vector_size(64)));
    return __builtin_convertvector((signed_words)((words)sums << (part ? 0 : 16)) >> 16, vec);
}
