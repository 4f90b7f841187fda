// Sets of bytes, and the shapes that UTF-8 allows.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t words[4];
} ByteSet;

static inline bool set_has(const ByteSet *set, uint8_t byte) { return set->words[byte >> 6] >> (byte & 63) & 1; }

static inline bool set_is_empty(ByteSet set) { return !(set.words[0] | set.words[1] | set.words[2] | set.words[3]); }

static inline ByteSet set_union(ByteSet a, ByteSet b) {
    for (int i = 0; i < 4; i++) a.words[i] |= b.words[i];
    return a;
}

static inline ByteSet set_common(ByteSet a, ByteSet b) {
    for (int i = 0; i < 4; i++) a.words[i] &= b.words[i];
    return a;
}

static inline ByteSet set_without(ByteSet a, ByteSet b) {
    for (int i = 0; i < 4; i++) a.words[i] &= ~b.words[i];
    return a;
}

// The set must not be empty.
static inline uint8_t set_lowest(ByteSet set) {
    int i = 0;
    while (!set.words[i]) i++;
    return (uint8_t)(64 * i + __builtin_ctzll(set.words[i]));
}

static inline ByteSet set_range(uint8_t first, uint8_t last) {
    ByteSet set = {{0}};
    for (int i = first >> 6; i <= last >> 6; i++) set.words[i] = UINT64_MAX;
    set.words[first >> 6] &= UINT64_MAX << (first & 63);
    set.words[last >> 6] &= UINT64_MAX >> (63 - (last & 63));
    return set;
}

// The second byte's range is what rules out overlong forms, surrogates and values past U+10FFFF.
typedef struct {
    uint8_t first_lead, last_lead, first_second, last_second, length;
} Utf8Form;

enum { UTF8_FORMS = 9 };

static const Utf8Form utf8_forms[UTF8_FORMS] = {
    {0x00, 0x7f, 0x00, 0x00, 1}, {0xc2, 0xdf, 0x80, 0xbf, 2}, {0xe0, 0xe0, 0xa0, 0xbf, 3},
    {0xe1, 0xec, 0x80, 0xbf, 3}, {0xed, 0xed, 0x80, 0x9f, 3}, {0xee, 0xef, 0x80, 0xbf, 3},
    {0xf0, 0xf0, 0x90, 0xbf, 4}, {0xf1, 0xf3, 0x80, 0xbf, 4}, {0xf4, 0xf4, 0x80, 0x8f, 4},
};

// The bytes that may stand at `position` in a character of this form.
static inline ByteSet utf8_bytes(const Utf8Form *form, int position) {
    if (position == 0) return set_range(form->first_lead, form->last_lead);
    return position == 1 ? set_range(form->first_second, form->last_second) : set_range(0x80, 0xbf);
}
