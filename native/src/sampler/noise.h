// Randomness without a state: each number is a hash of (seed, choice, purpose, position, token). A draw therefore does
// not depend on which draws came before it, on this worker or another.
#pragma once

#include <stdint.h>

// These values and the hash are part of every seeded reply.
typedef enum { BQ_NOISE_DRAW = 0, BQ_NOISE_XTC = 1 } bq_noise_purpose;

// Output number `index` of the SplitMix64 generator that starts at `key`.
static inline uint64_t bq_noise_bits(uint64_t key, uint64_t index) {
    uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

static inline uint64_t bq_noise_key(uint64_t seed, uint64_t choice, bq_noise_purpose purpose, uint64_t position) {
    return bq_noise_bits(bq_noise_bits(bq_noise_bits(bq_noise_bits(seed, 0), choice), purpose), position);
}

// Strictly between 0 and 1.
static inline double bq_noise_uniform(uint64_t bits) { return ((double)(bits >> 12) + 0.5) * 0x1p-52; }
