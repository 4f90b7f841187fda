// Memory that is freed all at once, and the way out of a call that cannot go on.
//
// Everything that the matcher allocates belongs to a region, so a failure deep in a walk can jump straight back to the
// public call, which has done `setjmp(region->escape)`, and leak nothing.
#pragma once

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Block Block;

typedef struct {
    jmp_buf escape;
    Block *blocks;
    char *free;
    size_t left;
    size_t bytes; // held in all
} Region;

// Sets bq_last_error() and jumps to the region's escape.
_Noreturn void bq_region_fail(Region *region, const char *reason);

void *bq_region_take(Region *region, size_t bytes); // not cleared
void *bq_region_take_zeroed(Region *region, size_t bytes);
void bq_region_release(Region *region);

// Arrays that grow. `data` is NULL or an earlier result; its content is kept.
void *bq_region_resize(Region *region, void *data, size_t bytes);

#define VECTOR(Type)                                                                                                   \
    struct {                                                                                                           \
        Type *at;                                                                                                      \
        size_t count, capacity;                                                                                        \
    }

#define PUSH(region, vector, ...)                                                                                      \
    do {                                                                                                               \
        if ((vector).count == (vector).capacity) {                                                                     \
            size_t grown = (vector).capacity ? 2 * (vector).capacity : 64;                                             \
            (vector).at = bq_region_resize(region, (vector).at, grown * sizeof *(vector).at);                          \
            (vector).capacity = grown;                                                                                 \
        }                                                                                                              \
        (vector).at[(vector).count] = __VA_ARGS__;                                                                     \
        (vector).count++;                                                                                              \
    } while (0)
