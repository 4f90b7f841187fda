// What the kernels' tests share: seeded numbers, and the list of instruction sets.
#pragma once

#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/kernels.h"
#include "check.h"

// Half a unit in the last place of a float, relative: the most that one rounding adds.
static const double ROUNDING = 0x1p-24;

static inline uint32_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 32);
}

// In [-magnitude, magnitude).
static inline float random_float(float magnitude) {
    return (float)((int32_t)random_bits() >> 8) * 0x1p-23f * magnitude;
}

static inline void *allocate(size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    CHECK(memory);
    return memory;
}

static inline void *copy_of(const void *memory, size_t bytes) { return memcpy(allocate(bytes), memory, bytes); }

static inline float *random_floats(size_t n, float magnitude) {
    float *values = allocate(n * sizeof *values);
    for (size_t i = 0; i < n; i++) values[i] = random_float(magnitude);
    return values;
}

// NULL past the last.
static inline const bq_kernel_table *instruction_set(int index) {
    return bq_instruction_set(index) ? bq_kernels_named(bq_instruction_set(index)) : NULL;
}

// Runs `call` with every instruction set as `k`, each time on the present contents of `out`, and checks that all leave
// the same bits there. The scalar set comes last, so its result remains.
#define ON_EVERY_SET(out, bytes, ...)                                                                                  \
    do {                                                                                                               \
        void *before = copy_of(out, bytes), *first = NULL;                                                             \
        const bq_kernel_table *k;                                                                                      \
        for (int set = 0; (k = instruction_set(set)); set++) {                                                         \
            memcpy(out, before, bytes);                                                                                \
            __VA_ARGS__;                                                                                               \
            if (!first) first = copy_of(out, bytes);                                                                   \
            if (memcmp(first, out, bytes)) fprintf(stderr, "%s differs from %s\n", k->name, bq_instruction_set(0));    \
            CHECK(!memcmp(first, out, bytes));                                                                         \
        }                                                                                                              \
        free(before), free(first);                                                                                     \
    } while (0)
