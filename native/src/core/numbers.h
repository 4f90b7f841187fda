// Small arithmetic helpers, and 16-bit floats in software.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

static inline int bq_min(int a, int b) { return a < b ? a : b; }
static inline int bq_max(int a, int b) { return a > b ? a : b; }
static inline int bq_ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline size_t bq_round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }

static inline double bq_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline uint16_t bq_read16(const void *at) {
    uint16_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint32_t bq_read32(const void *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline float bq_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bq_float_bits(float value) { return bq_read32(&value); }

static inline float bq_from_bf16(uint16_t half) { return bq_float_from_bits((uint32_t)half << 16); }

static inline float bq_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7FFF;
    if (rest < 0x0400) return bq_float_from_bits(sign | bq_float_bits((float)rest * 0x1p-24f));
    uint32_t exponent_gap = rest < 0x7C00 ? 127 - 15 : 255 - 31;
    return bq_float_from_bits(sign | ((rest << 13) + (exponent_gap << 23)));
}

// Rounds to nearest, ties to even. Too large a value gives the largest finite one.
static inline uint16_t bq_to_f16(float value) {
    uint32_t sign = bq_float_bits(value) >> 16 & 0x8000, rest = bq_float_bits(value) & 0x7FFFFFFF;
    if (rest > 0x7F800000) return 0x7E00;
    if (rest >= bq_float_bits(65504.0f)) return (uint16_t)(sign | 0x7BFF);
    // Beside 0.5, a float's last place is worth 2^-24, as a subnormal half's is.
    if (rest < bq_float_bits(0x1p-14f)) return (uint16_t)(sign | bq_float_bits(bq_float_from_bits(rest) + 0.5f));
    return (uint16_t)(sign | (rest - ((127u - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}
