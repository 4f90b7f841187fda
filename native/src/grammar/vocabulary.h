// A model's tokens, arranged for masking.
//
// The text tokens are split into slices by the characters they hold, such as "a space, then lower-case letters".
// Where a grammar provably takes any such text, the slice's stored mask stands in for a walk over its tokens.
#pragma once

#include <stdatomic.h>

#include "bonsaiq.h"
#include "grammar/byte_set.h"
#include "grammar/region.h"

enum {
    SLICES = 12,       // the last holds what fits no other, and has no masks
    SLICE_LENGTHS = 24 // lengths, in characters, up to which a slice has a mask each
};

// Siblings lie side by side. Tokens with equal text are siblings with equal bytes.
typedef struct {
    uint32_t children; // index of the first, or 0
    uint32_t token;
    uint8_t byte;
    uint8_t longest; // characters in the longest token here or below, up to 255
    bool has_token;
    bool is_last;
} TrieNode;

typedef struct {
    ByteSet first, rest; // the lead bytes of the first character, and of each other one
    ByteSet starts;      // the bytes that its tokens really start with
    uint32_t tokens;
    uint32_t trie;                             // the first node of the top level
    uint32_t *up_to_length[SLICE_LENGTHS + 1]; // masks; entry 0 is unused
    uint32_t *all;
} Slice;

struct bq_vocabulary {
    atomic_int owners;
    Region region;
    uint32_t tokens, mask_words;
    uint32_t longest; // bytes of a text token
    uint8_t *text;
    uint32_t *offsets;
    uint8_t *kinds;
    uint32_t *terminals; // a mask of the tokens that a token terminal can match
    VECTOR(uint32_t) end_tokens;
    VECTOR(TrieNode) nodes;
    Slice slices[SLICES];
};

static inline bool mask_has(const uint32_t *mask, uint32_t token) { return mask[token / 32] >> (token % 32) & 1; }

static inline void mask_add(uint32_t *mask, uint32_t token) { mask[token / 32] |= 1u << (token % 32); }

static inline void mask_merge(uint32_t *restrict mask, const uint32_t *restrict other, size_t words) {
    for (size_t i = 0; i < words; i++) mask[i] |= other[i];
}
