// The x86 intrinsics in portable C: SIMDe, and our own where Debian's SIMDe lacks one or rounds differently.
#pragma once

#include <math.h>

#include "core/numbers.h"

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512.h>

// The body of a function that makes each of `lanes` results from lane `i` of its arguments.
#define EMULATE(vector, lane_type, lanes, expression)                                                                  \
    lane_type made[lanes];                                                                                             \
    for (int i = 0; i < (lanes); i++) made[i] = (lane_type)(expression);                                               \
    vector result;                                                                                                     \
    memcpy(&result, made, sizeof result);                                                                              \
    return result

static inline uint16_t half_at(const void *x, int i) { return bq_read16((const uint8_t *)x + 2 * i); }
static inline int8_t byte_at(const void *x, int i) { return ((const int8_t *)x)[i]; }

// SIMDe multiplies and then adds, which rounds twice.
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
static inline __m256 _mm256_fmadd_ps(__m256 a, __m256 b, __m256 c) {
    EMULATE(__m256, float, 8, fmaf(a[i], b[i], c[i]));
}
static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    EMULATE(__m512, float, 16, fmaf(a[i], b[i], c[i]));
}

#undef _mm256_cvtph_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_ps
static inline __m256 _mm256_cvtph_ps(__m128i a) { EMULATE(__m256, float, 8, bq_from_f16(half_at(&a, i))); }
static inline __m512 _mm512_cvtph_ps(__m256i a) { EMULATE(__m512, float, 16, bq_from_f16(half_at(&a, i))); }
static inline __m512i _mm512_cvtepi8_epi32(__m128i a) { EMULATE(__m512i, int32_t, 16, byte_at(&a, i)); }
static inline __m512i _mm512_cvtepu16_epi32(__m256i a) { EMULATE(__m512i, int32_t, 16, half_at(&a, i)); }
static inline __m128i _mm512_cvtepi32_epi8(__m512i a) { EMULATE(__m128i, int8_t, 16, byte_at(&a, 4 * i)); }

static inline __m512 _mm512_cvtepi32_ps(__m512i a) {
    EMULATE(__m512, float, 16, (int32_t)bq_read32((const uint8_t *)&a + 4 * i));
}

#undef _mm512_shuffle_ps
static inline __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int picks) {
    EMULATE(__m512, float, 16, (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> 2 * (i % 4) & 3)]);
}

#undef _mm512_shuffle_f32x4
static inline __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int picks) {
    EMULATE(__m512, float, 16, (i < 8 ? a : b)[(picks >> 2 * (i / 4) & 3) * 4 + i % 4]);
}

#ifndef __mmask64
#define __mmask64 simde__mmask64
#endif
