// One mapping, handed out in order. Its pages become resident only when touched.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { BQ_CACHE_LINE = 64 };

typedef struct {
    uint8_t *base;
    size_t capacity, used;
    void *mapping;
    size_t mapping_bytes;
} bq_arena;

bool bq_arena_open(bq_arena *arena, size_t capacity);
void bq_arena_close(bq_arena *arena);

// Aligned to a cache line. NULL, with the error set, if it does not fit.
void *bq_arena_take(bq_arena *arena, size_t bytes);

bool bq_arena_make_read_only(bq_arena *arena);
