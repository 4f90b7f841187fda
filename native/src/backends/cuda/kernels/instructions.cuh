// What only a card can do. The tests' shim brings its own of each.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__

// sums += a * b, for a warp's 16 x 32 and 32 x 8 matrices, of uint8 and of int8. With g = lane / 4 and t = lane % 4, a
// lane holds
//
//     a[0], a[1]: rows g, g + 8 at depths 4t..4t+3     b[0]: column g at those depths
//     a[2], a[3]: the same, 16 deeper                  b[1]: the same, 16 deeper
//     sums[0], sums[1]: row g, columns 2t, 2t + 1      sums[2], sums[3]: row g + 8
__device__ inline void mma_16x8x32(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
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

// The launch's dynamic shared memory.
__device__ inline uint8_t *shared_room() {
    extern __shared__ __align__(128) uint8_t room[];
    return room;
}

// Begins to copy 16 bytes to shared memory. It has no eviction hint, since ptxas 13.1 can miscompile those.
__device__ inline void begin_copy(void *to, const void *from) {
    const unsigned target = (unsigned)__cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target), "l"(from) : "memory");
}

// A thread's copies since the last call become one batch.
__device__ inline void close_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// For all of the thread's batches but the latest few. Other threads see them after a barrier.
template <int BUT_LATEST = 0> __device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(BUT_LATEST) : "memory");
}

// From compute capability 9.0 on, launches overlap: the next may start once every block has called this.
__device__ inline void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until it has called this, a thread writes only shared memory, and reads only what no launch of the step has written
// so far: weights, the batch, and its layer's state. Every launch must call it, or later ones would not wait for those
// before it.
__device__ inline void wait_for_earlier_launches() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

#endif
