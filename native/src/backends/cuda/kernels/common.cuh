// Launching, and the arithmetic that the kernels share. Each function repeats its namesake in cpu/kernels/generic
// operation for operation: nvcc runs with --fmad=false, and its division and square root round as the CPU's do.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "backends/cuda/driver.h"
#include "instructions.cuh"

#define UNROLL _Pragma("unroll")
// A kernel's one argument. It stays in constant memory even where its arrays are indexed by a variable.
#define JOB(type) const __grid_constant__ type job

struct bq_gpu_stream {
    cudaStream_t stream;
    int processors, processor_shared_bytes, block_shared_bytes;
    bool overlaps_launches;
    cudaError_t first_error;

    bool follows_kernel = false; // only then may a launch overlap

    // Takes the result of every call that concerns the stream.
    void note(cudaError_t error) {
        follows_kernel = false;
        if (first_error == cudaSuccess) first_error = error;
    }
};

namespace {

constexpr int WARP = 32, LANES = BQ_LANES, PANEL_ROWS = BQ_PANEL_ROWS, LARGEST_HEAD = BQ_GPU_LARGEST_HEAD;
constexpr unsigned WHOLE_WARP = 0xFFFFFFFF;

// A kernel with `shared_bytes` has no other shared memory.
template <class Job>
void launch(bq_gpu_stream *to, void (*kernel)(Job), dim3 blocks, int threads, const Job *job, int shared_bytes = 0) {
    const bool overlaps = to->overlaps_launches && to->follows_kernel;
    // Kernels run side by side on a processor only if they divide its memory alike between L1 and shared memory.
    to->note(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    if (shared_bytes)
        to->note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, to->block_shared_bytes));
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {blocks, dim3(threads), (size_t)shared_bytes, to->stream, &overlap, overlaps};
    to->note(cudaLaunchKernelEx(&config, kernel, *job));
    to->follows_kernel = true;
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int most(int a, int b) { return a > b ? a : b; }

// Neighbours that move in as few loads as their size allows.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

using Piece = Pack<uint32_t, 4>;
constexpr int PIECE = sizeof(Piece);

template <class T, int N> __device__ Pack<T, N> load(const void *from) {
    return *static_cast<const Pack<T, N> *>(from);
}

__device__ int thread_id() { return threadIdx.x; }
__device__ int thread_count() { return blockDim.x; }
__device__ int lane_id() { return threadIdx.x % WARP; }
__device__ int warp_id() { return threadIdx.x / WARP; }
__device__ int warp_count() { return blockDim.x / WARP; }
__device__ float *row_of(bq_rows rows, int index) { return rows.values + index * rows.pitch; }

// These two by the whole block.
__device__ void begin_copies(void *to, const void *from, int bytes) {
    for (int at = thread_id() * PIECE; at < bytes; at += thread_count() * PIECE)
        begin_copy((uint8_t *)to + at, (const uint8_t *)from + at);
}

__device__ void prefetch_all(const uint8_t *from, int bytes) {
    constexpr int LINE = 128;
    for (int at = thread_id() * LINE; at < bytes; at += thread_count() * LINE) prefetch(from + at);
}

// Each half of a warp plays one of the CPU's 16-lane vectors. The whole warp must call these.
__device__ float sum_of_lanes(float x) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

__device__ float largest_of_lanes(float x) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
        x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    }
    return x;
}

__device__ float add_squares(float sum, const float *x, int n) {
    x += thread_id() % LANES;
#pragma unroll 32
    for (int i = 0; i < n; i += LANES) sum = fmaf(x[i], x[i], sum);
    return sum;
}

__device__ float exponential(float x) {
    const float biased_rounder = BQ_ROUNDER + 127, clamped = x > 64 ? 64 : x < -64 ? -64 : x;
    const float biased_twos = fmaf(clamped, 0x1.715476p+0f, biased_rounder), twos = biased_twos - biased_rounder;
    const float rest = fmaf(twos, -0x1.7f7d1cp-20f, fmaf(twos, -0x1.62e4p-1f, clamped));
    float series = fmaf(1.0f / 720, rest, 0.008363f);
    series = fmaf(series, rest, 1.0f / 24);
    series = fmaf(series, rest, 0.1666655f);
    series = fmaf(series, rest, 0.5f);
    series = fmaf(series, rest, 1);
    series = fmaf(series, rest, 1);
    return x < -64 ? 0 : series * __uint_as_float(__float_as_uint(biased_twos) << 23);
}

__device__ float times_sigmoid(float numerator, float x) { return numerator / (1 + exponential(0 - x)); }

__device__ float rms_factor(float squares, int n, float epsilon) { return 1 / sqrtf(squares / (float)n + epsilon); }

// The factor of an RMS norm. The whole block calls this: all fill(first, count) the staging, and the first warp adds.
template <int ROOM, class Fill>
__device__ float staged_rms_factor(float (&staging)[ROOM], int n, float epsilon, Fill fill) {
    __shared__ float factor;
    float sum = 0;
    for (int first = 0; first < n; first += ROOM) {
        const int count = least(ROOM, n - first);
        __syncthreads();
        fill(first, count);
        __syncthreads();
        if (!warp_id()) sum = add_squares(sum, staging, count);
    }
    if (!warp_id()) sum = sum_of_lanes(sum);
    if (!thread_id()) factor = rms_factor(sum, n, epsilon);
    __syncthreads();
    return factor;
}

// Over value(0..n).
template <int ROOM, class Value>
__device__ float block_rms_factor(float (&staging)[ROOM], int n, float epsilon, Value value) {
    return staged_rms_factor(staging, n, epsilon, [&](int first, int count) {
        for (int i = thread_id(); i < count; i += thread_count()) staging[i] = value(first + i);
    });
}

// The normalised Walsh-Hadamard transform of each run of `block` values. The whole block calls this, and it has
// barriers before and after.
__device__ void hadamard(float *x, int block, int n) {
    for (int distance = 1; distance < block; distance *= 2) {
        const float factor = distance == 1 ? 1 / sqrtf((float)block) : 1;
        __syncthreads();
        for (int pair = thread_id(); pair < n / 2; pair += thread_count()) {
            const int low = 2 * pair - (pair & (distance - 1));
            const float a = x[low] * factor, b = x[low + distance] * factor;
            x[low] = a + b, x[low + distance] = a - b;
        }
    }
    __syncthreads();
}

// Rounds a group to int8. Magnitudes are compared by their bits, which order them as their values do.
struct Rounding {
    float largest;

    __device__ static unsigned magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

    __device__ explicit Rounding(unsigned largest_magnitude) {
        largest = __uint_as_float(most(largest_magnitude, magnitude(0x1p-80f)));
    }

    // The whole warp calls this, each lane with the largest magnitude that it has seen.
    __device__ static Rounding of_warp(unsigned own) { return Rounding(__reduce_max_sync(WHOLE_WARP, own)); }

    __device__ float scale() const { return largest * (1.0f / 127); }
    __device__ int8_t code(float x) const { return (int8_t)__float_as_uint(fmaf(x, 127 / largest, BQ_ROUNDER)); }
};

} // namespace
