// Finding a card, and sizing, taking and freeing an engine's memory on it.
#include "backends/cuda/device.h"

#include <stdlib.h>

#include "backends/cpu/segment.h"
#include "backends/cuda/batch.h"
#include "core/handle.h"
#include "model/step.h"

_Static_assert((int)BQ_GPU_SEGMENT_TOKENS == BQ_SEGMENT_TOKENS && (int)BQ_GPU_CONV_TAPS == BQ_MAX_CONV_TAPS &&
                   (int)BQ_GPU_SHARED_INPUTS == BQ_MAX_SHARED_INPUTS,
               "the GPU's constants are the engine's");

static bool passed(const char *fault) { return !fault || bq_fail("the GPU failed: %s", fault); }

bool bq_gpu_describe(const bq_gpu_driver *driver, bq_gpu_card *card) {
    const char *fault = driver->describe(card);
    if (fault) return bq_fail("cannot use a GPU: %s", fault);
    return card->major >= 8 || bq_fail("cannot use a GPU: %s has compute capability %d.%d, and 8.0 is the least",
                                       card->name, card->major, card->minor);
}

bool bq_gpu_memory(const bq_gpu_driver *driver, uint64_t *free_bytes, uint64_t *total_bytes) {
    return passed(driver->memory(free_bytes, total_bytes));
}

bool bq_gpu_supports(const bq_architecture *a) {
    const int size = a->delta_head_size; // a thread keeps a column of the state in its registers
    if (size && size != 32 && size != 64 && size != 128)
        return bq_fail("the DeltaNet head size is %d, but must be 32, 64 or 128 on a GPU", size);
    return a->hadamard_block <= BQ_GPU_LARGEST_HADAMARD ||
           bq_fail("the Hadamard block is %d, but must be at most %d on a GPU", a->hadamard_block,
                   BQ_GPU_LARGEST_HADAMARD);
}

static void size_scratch(const bq_architecture *a, const bq_capacity *capacity, size_t bytes[BQ_GPU_BUFFERS]) {
    const size_t column_bytes = capacity->max_rows * sizeof(float);
    bytes[BQ_GPU_RESIDUAL] = column_bytes * a->width;
    bytes[BQ_GPU_PROJECTED] = column_bytes * bq_projected_width(a);
    bytes[BQ_GPU_MIXED] = column_bytes * bq_mixed_width(a);
    bytes[BQ_GPU_LOGITS] = sizeof(float) * capacity->max_logit_rows * bq_padded_rows(a->vocab_size);
    bytes[BQ_GPU_PARTIALS] = sizeof(float) * bq_gpu_most_tasks(a, capacity->max_rows) * a->kv_heads *
                             BQ_GPU_BLOCK_QUERIES * (a->head_size + 2);
    bytes[BQ_GPU_BATCH] = bq_gpu_batch_bytes(a, capacity->max_rows);
    // Only the residual stream feeds several matrices at once.
    for (int i = 0; i < BQ_GPU_SHARED_INPUTS; i++)
        bytes[BQ_GPU_FORMS + i] = column_bytes * (i ? a->width : bq_widest_input(a));
}

size_t bq_gpu_scratch_bytes(const bq_architecture *a, const bq_capacity *capacity) {
    size_t bytes[BQ_GPU_BUFFERS], total = 0;
    size_scratch(a, capacity, bytes);
    for (int i = 0; i < BQ_GPU_WEIGHTS; i++) total += bytes[i];
    return total;
}

static bool allocate(bq_gpu *gpu, void **memory, size_t bytes, bool on_host) {
    const char *fault = bytes ? gpu->driver->allocate(memory, bytes, on_host) : NULL;
    return !fault || bq_fail("cannot take %zu bytes of %s memory: %s", bytes, on_host ? "page-locked" : "GPU", fault);
}

static bool size_pool(size_t *bytes, int count, uint64_t each_bytes) {
    return (count >= 0 && !__builtin_mul_overflow((uint64_t)count, each_bytes, bytes)) ||
           bq_fail("cannot take %d blocks of %llu bytes", count, (unsigned long long)each_bytes);
}

bool bq_gpu_open(bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    const bq_capacity *capacity = &engine->capacity;
    bq_gpu *gpu = engine->gpu = calloc(1, sizeof *gpu);
    if (!gpu) return bq_fail("out of memory");
    gpu->driver = capacity->gpu;

    size_t bytes[BQ_GPU_BUFFERS] = {[BQ_GPU_WEIGHTS] = engine->weights.capacity};
    size_scratch(a, capacity, bytes);
    if (!size_pool(&bytes[BQ_GPU_PAGES], capacity->pages, engine->sizes.page_bytes) ||
        !size_pool(&bytes[BQ_GPU_STATES], capacity->states, engine->sizes.state_bytes) ||
        !size_pool(&bytes[BQ_GPU_DRAFT_LOGS], capacity->drafting_states, engine->sizes.draft_log_bytes) ||
        !passed(gpu->driver->open(&gpu->stream)))
        return false;
    for (int i = 0; i < BQ_GPU_BUFFERS; i++)
        if (!allocate(gpu, &gpu->buffers[i], bytes[i], false)) return false;

    gpu->residual = (bq_gpu_rows){gpu->buffers[BQ_GPU_RESIDUAL], a->width};
    gpu->projected = (bq_gpu_rows){gpu->buffers[BQ_GPU_PROJECTED], bq_projected_width(a)};
    gpu->mixed = (bq_gpu_rows){gpu->buffers[BQ_GPU_MIXED], bq_mixed_width(a)};
    gpu->logits = (bq_gpu_rows){gpu->buffers[BQ_GPU_LOGITS], bq_padded_rows(a->vocab_size)};
    gpu->weights = (bq_arena){.base = gpu->buffers[BQ_GPU_WEIGHTS], .capacity = bytes[BQ_GPU_WEIGHTS]};
    gpu->outbox.capacity = bytes[BQ_GPU_BATCH];
    engine->pages.base = gpu->buffers[BQ_GPU_PAGES];
    engine->states.base = gpu->buffers[BQ_GPU_STATES];
    engine->draft_logs.base = gpu->buffers[BQ_GPU_DRAFT_LOGS];

    void *outbox = NULL, *logits = NULL;
    const bool taken =
        allocate(gpu, &outbox, bytes[BQ_GPU_BATCH], true) && allocate(gpu, &logits, bytes[BQ_GPU_LOGITS], true);
    gpu->outbox.base = outbox, gpu->host_logits = logits;
    return taken;
}

void bq_gpu_close(bq_gpu *gpu) {
    if (!gpu) return;
    if (gpu->stream) gpu->driver->close(gpu->stream);
    for (int i = 0; i < BQ_GPU_GRAPHS; i++)
        if (gpu->graphs[i].handle) gpu->driver->free_graph(gpu->graphs[i].handle);
    for (int i = 0; i < BQ_GPU_BUFFERS; i++) gpu->driver->release(gpu->buffers[i], false);
    gpu->driver->release(gpu->outbox.base, true);
    gpu->driver->release(gpu->host_logits, true);
    free(gpu);
}

bool bq_gpu_finish(bq_gpu *gpu) {
    const char *fault = gpu->driver->finish(gpu->stream);
    gpu->progress++;
    return passed(fault);
}

void bq_gpu_copy(bq_gpu *gpu, void *to, const void *from, size_t bytes) {
    if (bytes && to != from) gpu->driver->copy(gpu->stream, to, from, bytes);
}

void bq_gpu_clear(bq_gpu *gpu, void *memory, size_t bytes) { gpu->driver->clear(gpu->stream, memory, bytes); }

uint64_t bq_gpu_progress(const bq_gpu *gpu) { return gpu->progress; }
