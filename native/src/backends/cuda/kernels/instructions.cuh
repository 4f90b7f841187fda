// What only a card can do. The tests' shim brings its own of each.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__

// sums += a * b, for a warp's 16 x 32 and 32 x 8 matrices of int8. With g = lane / 4 and t = lane % 4, a lane holds
//
//     a[0], a[1]: rows g, g + 8 at depths 4t..4t+3     b[0]: column g at those depths
//     a[2], a[3]: the same, 16 deeper                  b[1]: the same, 16 deeper
//     sums[0], sums[1]: row g, columns 2t, 2t + 1      sums[2], sums[3]: row g + 8
__device__ inline void mma_16x8x32(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ inline float from_f16(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// As bq_to_f16(): too large a value gives the largest finite one.
__device__ inline uint16_t to_f16(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value));
    return half;
}

__device__ inline void prefetch(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(line)));
}

// One of `items` that nobody has claimed yet, or -1.
__device__ inline int claim(unsigned *claimed, int items) {
    const unsigned item = atomicAdd(claimed, 1);
    return item < (unsigned)items ? (int)item : -1;
}

// What a block wrote before counting is seen by every block that has waited for the count.
__device__ inline void count_done(unsigned *done) {
    __threadfence();
    atomicAdd(done, 1);
}

__device__ inline void wait_for_count(const volatile unsigned *done, int items) {
    while (*done < (unsigned)items) __nanosleep(32);
    __threadfence();
}

#endif
