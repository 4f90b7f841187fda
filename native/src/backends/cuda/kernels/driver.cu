// The CUDA library: driver.h over the CUDA runtime, which is linked in, so only NVIDIA's driver is needed.
#include <new>
#include <stdio.h>

#include "attention.cuh"
#include "delta_net.cuh"
#include "products.cuh"
#include "rows.cuh"

namespace {

const char *fault_of(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

const char *describe(bq_gpu_card *card) {
    int driver_version = 0, cards = 0;
    cudaDriverGetVersion(&driver_version);
    if (!driver_version) return "no NVIDIA driver is installed";
    const cudaError_t error = cudaGetDeviceCount(&cards);
    if (error == cudaErrorNoDevice || (error == cudaSuccess && !cards)) return "the NVIDIA driver finds no card";
    if (error != cudaSuccess) return fault_of(error);
    cudaDeviceProp properties;
    if (const char *fault = fault_of(cudaGetDeviceProperties(&properties, 0))) return fault;
    snprintf(card->name, sizeof card->name, "%s", properties.name);
    card->major = properties.major, card->minor = properties.minor;
    return nullptr;
}

const char *memory(uint64_t *free_bytes, uint64_t *total_bytes) {
    size_t available = 0, total = 0;
    const cudaError_t error = cudaMemGetInfo(&available, &total);
    *free_bytes = available, *total_bytes = total;
    return fault_of(error);
}

const char *allocate(void **block, size_t bytes, bool on_host) {
    return fault_of(on_host ? cudaMallocHost(block, bytes) : cudaMalloc(block, bytes));
}

void release(void *block, bool on_host) {
    if (block) on_host ? cudaFreeHost(block) : cudaFree(block);
}

const char *open_stream(bq_gpu_stream **out) {
    cudaStream_t stream;
    cudaDeviceProp card;
    if (const char *fault = fault_of(cudaGetDeviceProperties(&card, 0))) return fault;
    if (const char *fault = fault_of(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking))) return fault;
    *out = new (std::nothrow) bq_gpu_stream{.stream = stream,
                                            .processors = card.multiProcessorCount,
                                            .processor_shared_bytes = (int)card.sharedMemPerMultiprocessor,
                                            .block_shared_bytes = (int)card.sharedMemPerBlockOptin,
                                            .overlaps_launches = card.major >= 9,
                                            .first_error = cudaSuccess};
    if (*out) return nullptr;
    cudaStreamDestroy(stream);
    return "out of memory";
}

const char *finish(bq_gpu_stream *to) {
    to->note(cudaStreamSynchronize(to->stream));
    return fault_of(to->first_error);
}

void close_stream(bq_gpu_stream *to) {
    finish(to);
    cudaStreamDestroy(to->stream);
    delete to;
}

void copy(bq_gpu_stream *to, void *target, const void *source, size_t bytes) {
    to->note(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, to->stream));
}

void clear(bq_gpu_stream *to, void *block, size_t bytes) { to->note(cudaMemsetAsync(block, 0, bytes, to->stream)); }

void begin_graph(bq_gpu_stream *to) { to->note(cudaStreamBeginCapture(to->stream, cudaStreamCaptureModeThreadLocal)); }

void *end_graph(bq_gpu_stream *to) {
    cudaGraph_t recorded = nullptr;
    cudaGraphExec_t graph = nullptr;
    to->note(cudaStreamEndCapture(to->stream, &recorded));
    if (to->first_error == cudaSuccess) to->note(cudaGraphInstantiateWithFlags(&graph, recorded, 0));
    if (recorded) cudaGraphDestroy(recorded);
    return to->first_error == cudaSuccess ? graph : nullptr;
}

void run_graph(bq_gpu_stream *to, void *graph) { to->note(cudaGraphLaunch((cudaGraphExec_t)graph, to->stream)); }

void free_graph(void *graph) { cudaGraphExecDestroy((cudaGraphExec_t)graph); }

} // namespace

extern "C" {
__attribute__((visibility("default"))) bq_gpu_driver bq_cuda_driver = {
    .describe = describe,
    .memory = memory,
    .allocate = allocate,
    .release = release,
    .open = open_stream,
    .close = close_stream,
    .finish = finish,
    .copy = copy,
    .clear = clear,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .run_graph = run_graph,
    .free_graph = free_graph,
    .embed = embed,
    .keep_hidden = keep_hidden,
    .gather = gather,
    .multiply = multiply,
    .attend = attend,
    .store_keys = store_keys,
    .move_cells = move_cells,
    .delta_net = delta_net,
};
}
