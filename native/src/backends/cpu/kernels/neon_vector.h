// The operations of scalar_vector.h, on four 128-bit registers.
#pragma once

#include <arm_neon.h>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/specialize.h"
#include "core/numbers.h"

typedef struct {
    float32x4_t part[4];
} vec;

enum { VEC_ACCUMULATORS = 6 };

#define PARTWISE(expression)                                                                                           \
    vec result;                                                                                                        \
    BQ_UNROLL for (int i = 0; i < 4; i++) result.part[i] = (float32x4_t)(expression);                                  \
    return result

BQ_INLINE uint16x4_t part_halves(const void *x, int i) { return (uint16x4_t)vld1_u8((const uint8_t *)x + 8 * i); }

BQ_INLINE vec vec_set(float x) { PARTWISE(vdupq_n_f32(x)); }
BQ_INLINE vec vec_load(const float *x) { PARTWISE(vld1q_f32(x + 4 * i)); }
BQ_INLINE vec vec_load_f16(const void *x) { PARTWISE(vcvt_f32_f16((float16x4_t)part_halves(x, i))); }
BQ_INLINE vec vec_load_bf16(const void *x) { PARTWISE(vshll_n_u16(part_halves(x, i), 16)); }
BQ_INLINE float vec_first(vec a) { return vgetq_lane_f32(a.part[0], 0); }

BQ_INLINE vec vec_load_i8(const void *x) {
    int8x16_t loaded = vld1q_s8(x);
    int16x8_t wide[2] = {vmovl_s8(vget_low_s8(loaded)), vmovl_high_s8(loaded)};
    PARTWISE(vcvtq_f32_s32(i % 2 ? vmovl_high_s16(wide[i / 2]) : vmovl_s16(vget_low_s16(wide[i / 2]))));
}

BQ_INLINE void vec_store(float *out, vec a) { BQ_UNROLL for (int i = 0; i < 4; i++) vst1q_f32(out + 4 * i, a.part[i]); }

BQ_INLINE void vec_store_low_bytes(uint8_t *out, vec a) {
    uint16x8_t low = vuzp1q_u16((uint16x8_t)a.part[0], (uint16x8_t)a.part[1]);
    uint16x8_t high = vuzp1q_u16((uint16x8_t)a.part[2], (uint16x8_t)a.part[3]);
    vst1q_u8(out, vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high));
}

BQ_INLINE vec vec_add(vec a, vec b) { PARTWISE(vaddq_f32(a.part[i], b.part[i])); }
BQ_INLINE vec vec_sub(vec a, vec b) { PARTWISE(vsubq_f32(a.part[i], b.part[i])); }
BQ_INLINE vec vec_mul(vec a, vec b) { PARTWISE(vmulq_f32(a.part[i], b.part[i])); }
BQ_INLINE vec vec_div(vec a, vec b) { PARTWISE(vdivq_f32(a.part[i], b.part[i])); }
BQ_INLINE vec vec_fma(vec a, vec b, vec c) { PARTWISE(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
BQ_INLINE vec vec_abs(vec a) { PARTWISE(vabsq_f32(a.part[i])); }

// Arm's own maximum and minimum treat NaN and the two zeros differently from x86's.
BQ_INLINE vec vec_max(vec a, vec b) { PARTWISE(vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), a.part[i], b.part[i])); }
BQ_INLINE vec vec_min(vec a, vec b) { PARTWISE(vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i])); }

BQ_INLINE vec vec_in_turn(vec a) { return a; }

BQ_INLINE vec vec_zero_if_less(vec value, vec a, vec b) {
    PARTWISE(vbicq_u32((uint32x4_t)value.part[i], vcltq_f32(a.part[i], b.part[i])));
}

BQ_INLINE vec vec_low_bits_to_exponent(vec a) { PARTWISE(vshlq_n_u32((uint32x4_t)a.part[i], 23)); }

BQ_INLINE vec vec_swap(vec a, int distance) {
    PARTWISE(distance == 1   ? vrev64q_f32(a.part[i])
             : distance == 2 ? vextq_f32(a.part[i], a.part[i], 2)
                             : a.part[i ^ distance / 4]);
}

// ---- For generic/codes.h ----

typedef uint32_t words __attribute__((vector_size(16)));

BQ_INLINE vec vec_from_words(const words *parts) { PARTWISE(parts[i]); }

BQ_INLINE words words_look_up(const uint8_t *table, words nibbles) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

BQ_INLINE words words_first_trits(words fractions) {
    uint8x16_t from_one = vcgtq_s8((int8x16_t)fractions, vdupq_n_s8(-43));
    return (words)vsubq_u8(vshrq_n_u8(from_one, 7), vcgtq_s8((int8x16_t)fractions, vdupq_n_s8(42)));
}
