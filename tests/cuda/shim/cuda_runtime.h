// As much of CUDA as the kernels use, played on the CPU. threads.cpp has the kernels' side and runtime.cpp the host's.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time. It finds what the last one left, and ASan guards both ends.
#define __shared__ static

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
int __shfl_xor_sync(unsigned mask, int value, int distance);
float __shfl_xor_sync(unsigned mask, float value, int distance);
unsigned __reduce_max_sync(unsigned mask, unsigned value);
int __dp4a(int a, int b, int sum);
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// In place of the kernels' instructions.cuh.
void mma_16x8x32(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
float from_f16(uint16_t half);
uint16_t to_f16(float value);
[[gnu::no_sanitize_thread]] inline void prefetch(const void *line) { (void)*(const volatile uint8_t *)line; }
uint8_t *shared_room();
void note_copy(void *to, const void *from);
void close_copies();
void finish_copies(unsigned but_latest);
template <int BUT_LATEST = 0> void wait_for_copies() { finish_copies(BUT_LATEST); }
inline void let_next_launch_start() {}
void wait_for_earlier_launches();

// The bytes arrive only when they are waited for, and until then the target is NaN. The sanitizers check both ends
// here.
inline void begin_copy(void *to, const void *from) {
    using Piece [[gnu::vector_size(16)]] = int;
    [[maybe_unused]] const Piece read = *(const volatile Piece *)from;
    *(Piece *)to = Piece{-1, -1, -1, -1};
    note_copy(to, from);
}

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorNoDevice, cudaErrorInvalidConfiguration };
enum { cudaStreamNonBlocking, cudaMemcpyDefault, cudaStreamCaptureModeThreadLocal };
enum { cudaFuncAttributePreferredSharedMemoryCarveout, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
using cudaStream_t = struct Stream *;
using cudaGraph_t = struct Graph *;
using cudaGraphExec_t = struct Graph *;

struct cudaDeviceProp {
    char name[256];
    int major, minor, multiProcessorCount;
    size_t sharedMemPerMultiprocessor, sharedMemPerBlockOptin;
};

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMallocHost(void **memory, size_t bytes);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *copy, cudaGraph_t graph, int flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph);

namespace shim {
void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &kernel);
cudaError_t enqueue_grid(cudaLaunchConfig_t config, std::function<void()> kernel);
// The tests make the shim misbehave through $BONSAIQ_SHIM_FAULT.
bool has_fault(const char *name);
// Stops the process, and names the running block.
void require(bool sound, const char *fault);
// Whether the running thread has called wait_for_earlier_launches().
bool has_waited();

// What races.cpp must know.
void watch(const void *memory, size_t bytes);
void stop_watching(const void *memory);
void begin_launch(bool overlaps);
void begin_block();
} // namespace shim

template <class Job> cudaError_t cudaFuncSetAttribute(void (*)(Job), int, int) { return cudaSuccess; }

// The argument is copied now, as a real launch or capture copies it.
template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Job), const Job &job) {
    return shim::enqueue_grid(*config, [kernel, job] { kernel(job); });
}
