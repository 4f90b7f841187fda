// Plays the CUDA runtime. Work runs only when its stream is waited for, and at all other times device memory cannot be
// touched, so host code that reads a result early, reuses a buffer early or follows a device pointer is caught.
#include "cuda_runtime.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

struct Graph {
    std::vector<std::function<void()>> work;
};

struct Stream {
    Graph queued, *recording = nullptr;

    cudaError_t add(std::function<void()> work) {
        (recording ? *recording : queued).work.push_back(std::move(work));
        return cudaSuccess;
    }
};

namespace {

// Larger blocks are left unfilled, so that a test of offsets past 32 bits touches only the pages that it uses.
constexpr size_t LARGEST_FILLED_BYTES = 64 << 20;

std::map<void *, size_t> blocks;
size_t used_bytes;
std::deque<unsigned> launched_blocks;

size_t card_bytes() { return shim::has_fault("small card") ? 64 << 20 : size_t(16) << 30; }

// It has the least shared memory of any card that is served, but in a dry run it is an H100.
cudaDeviceProp card() {
    if (shim::has_fault("dry run")) return {"the CPU shim", 9, 0, 132, 228 << 10, 227 << 10};
    return {"the CPU shim", shim::has_fault("old card") ? 7 : 9, 0, 4, 100 << 10, 99 << 10};
}

void protect(void *block, int access) { mprotect(block, blocks[block] / getpagesize() * getpagesize(), access); }

} // namespace

bool shim::has_fault(const char *name) {
    const char *fault = getenv("BONSAIQ_SHIM_FAULT");
    return fault && !strcmp(fault, name);
}

cudaError_t shim::enqueue_grid(cudaLaunchConfig_t config, std::function<void()> kernel) {
    const dim3 grid = config.gridDim, threads = config.blockDim;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads.x || threads.x > 1024 ||
        config.dynamicSmemBytes > card().sharedMemPerBlockOptin || has_fault("launch"))
        return cudaErrorInvalidConfiguration;
    if (has_fault("dry run")) return config.stream->add([=] { launched_blocks.push_back(grid.x * grid.y * grid.z); });
    return config.stream->add([=] { run_grid(config, kernel); });
}

// In a dry run the shim only notes each grid. This gives the next one's blocks, or 0.
extern "C" [[gnu::visibility("default")]] unsigned shim_next_launch() {
    if (launched_blocks.empty()) return 0;
    const unsigned blocks = launched_blocks.front();
    launched_blocks.pop_front();
    return blocks;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = shim::has_fault("no driver") ? 0 : 13000;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = !shim::has_fault("no card");
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = card();
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = card_bytes() - used_bytes, *total_bytes = card_bytes();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (used_bytes + bytes > card_bytes() || posix_memalign(memory, getpagesize(), bytes))
        return cudaErrorMemoryAllocation;
    if (bytes <= LARGEST_FILLED_BYTES) memset(*memory, 0xFF, bytes); // every float starts as NaN
    used_bytes += blocks[*memory] = bytes;
    protect(*memory, PROT_NONE);
    shim::watch(*memory, bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    used_bytes -= blocks.at(memory);
    protect(memory, PROT_READ | PROT_WRITE);
    blocks.erase(memory);
    shim::stop_watching(memory);
    return cudaFreeHost(memory);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    return (*memory = malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int) {
    *stream = new Stream;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (stream->recording) abort();
    for (const auto &block : blocks) protect(block.first, PROT_READ | PROT_WRITE);
    for (const auto &work : stream->queued.work) work();
    stream->queued.work.clear();
    for (const auto &block : blocks) protect(block.first, PROT_NONE);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, cudaStream_t stream) {
    return stream->add([=] { memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return stream->add([=] { memset(memory, value, bytes); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    stream->recording = new Graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = stream->recording, stream->recording = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *copy, cudaGraph_t graph, int) {
    *copy = new Graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    return stream->add([graph] {
        for (const auto &work : graph->work) work();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
