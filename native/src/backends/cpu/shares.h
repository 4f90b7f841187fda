// How a run's items are divided. Each thread is dealt a share of neighbouring items, and claims from its front. One
// that has finished claims from the back of the others'. So a thread mostly writes a cache line of its own, reads the
// weights in one stream, and meets the same rows in one stage after another.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/numbers.h"

// Aligned so that it can change in one atomic step.
typedef struct {
    _Alignas(uint64_t) int32_t begin;
    int32_t end;
} bq_items;

static inline bq_items bq_share(int items, int shares, int index) {
    return (bq_items){(int32_t)((int64_t)items * index / shares), (int32_t)((int64_t)items * (index + 1) / shares)};
}

// Takes half of what is left, so claims shrink to single items and the threads end together.
static inline bq_items bq_claim(bq_items *left, bool own) {
    const int count = bq_ceil_div(left->end - left->begin, 2);
    if (own) return left->begin += count, (bq_items){left->begin - count, left->begin};
    return left->end -= count, (bq_items){left->end, left->end + count};
}
