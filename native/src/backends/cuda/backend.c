// The CUDA back end's table of operations, its card, and its memory there.
#include <stdlib.h>

#include "backends/cuda/gpu.h"
#include "core/handle.h"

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

static const char *lacking_attention(const bq_attention_spec *a) {
    if (a->both_ways) return "attention that goes both ways";
    if (a->window) return "sliding windows";
    if (a->sinks) return "attention sinks";
    if (a->head_size > BQ_GPU_LARGEST_HEAD) return "heads of more than 256";
    if (a->output_bias) return "a bias after attention";
    if (a->query_growth) return "queries that grow with the position";
    return a->value_norm || a->values_from_keys || a->shares_kv ? "normalised or shared values" : NULL;
}

static const char *lacking_in_layer(const bq_layer_spec *spec) {
    if (spec->experts.count) return "experts";
    if (spec->mixer == BQ_SHORT_CONV) return "short convolutions";
    if (spec->mixer == BQ_ATTENTION && lacking_attention(&spec->attention)) return lacking_attention(&spec->attention);
    if (spec->norm.centred || spec->norm_place != BQ_NORM_BEFORE) return "LayerNorms, or norms after a branch";
    if (spec->ffn.activation != BQ_SILU || spec->ffn.ungated || spec->ffn.bias)
        return "an FFN other than SwiGLU without biases";
    return spec->scaled_output ? "scaled layers" : NULL;
}

// What the model needs and no kernel does, or NULL.
static const char *lacking(const bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    for (int l = 0; l < bq_all_layers(a); l++)
        if (lacking_in_layer(&engine->layers[l].spec)) return lacking_in_layer(&engine->layers[l].spec);
    if (a->position_rows || a->type_rows || a->embedding_norm.epsilon || a->layer_input_width)
        return "embeddings other than the token's";
    if (a->output_norm.centred) return "LayerNorms";
    for (int p = 0; p < BQ_MAX_PROJECTIONS; p++)
        if (a->projections[p].inputs) return "projections outside the layers";
    return a->logit_cap ? "capped logits" : NULL;
}

static bool measure(const bq_engine *engine, size_t *bytes) {
    const bq_architecture *a = &engine->architecture;
    if (lacking(engine))
        return bq_fail("this model needs %s, which no GPU kernel runs; use --device cpu", lacking(engine));
    for (int l = 0; l < a->layer_count; l++) {
        const int size =
            engine->layers[l].spec.delta_net.head_size; // a thread keeps a column of the state in registers
        if (engine->layers[l].spec.mixer == BQ_DELTA_NET && size != 32 && size != 64 && size != 128)
            return bq_fail("the DeltaNet head size is %d, but must be 32, 64 or 128 on a GPU", size);
    }
    *bytes = bq_gpu_batch_bytes(engine) + bq_gpu_partials_bytes(engine);
    return a->hadamard_block <= BQ_GPU_LARGEST_HADAMARD ||
           bq_fail("the Hadamard block is %d, but must be at most %d on a GPU", a->hadamard_block,
                   BQ_GPU_LARGEST_HADAMARD);
}

static bool allocate(bq_gpu *gpu, bq_arena *arena, size_t bytes, bool on_host) {
    void *memory = NULL;
    const char *fault = bytes ? gpu->driver->allocate(&memory, bytes, on_host) : NULL;
    if (fault) return bq_fail("cannot take %zu bytes of %s memory: %s", bytes, on_host ? "page-locked" : "GPU", fault);
    *arena = (bq_arena){.base = memory, .capacity = bytes};
    return true;
}

static bool open_gpu(bq_engine *engine) {
    bq_arena *buffers = engine->buffers, logits = {0};
    bq_gpu *gpu = engine->device = calloc(1, sizeof *gpu);
    if (!gpu) return bq_fail("out of memory");
    gpu->driver = engine->capacity.gpu;
    engine->capacity.instruction_set = "cuda";
    if (!passed(gpu->driver->open(&gpu->stream))) return false;
    for (int i = 0; i < BQ_BUFFERS; i++)
        if (!allocate(gpu, &buffers[i], buffers[i].capacity, false)) return false;
    if (!allocate(gpu, &gpu->weights, engine->weights.capacity, false) ||
        !allocate(gpu, &engine->batch_room, bq_gpu_batch_bytes(engine), true) ||
        !allocate(gpu, &logits, buffers[BQ_LOGITS].capacity, true))
        return false;
    engine->host_logits = (float *)logits.base;
    gpu->partials = (float *)(buffers[BQ_BACKEND_SCRATCH].base + engine->batch_room.capacity);
    return (gpu->pool = bq_pool_new(engine->capacity.threads));
}

static void close_gpu(bq_engine *engine) {
    bq_gpu *gpu = bq_gpu_of(engine);
    if (gpu->stream) gpu->driver->close(gpu->stream);
    for (int i = 0; i < BQ_GPU_GRAPHS; i++)
        if (gpu->graphs[i].handle) gpu->driver->free_graph(gpu->graphs[i].handle);
    for (int i = 0; i < BQ_BUFFERS; i++) gpu->driver->release(engine->buffers[i].base, false);
    gpu->driver->release(gpu->weights.base, false);
    gpu->driver->release(engine->batch_room.base, true);
    gpu->driver->release(engine->host_logits, true);
    bq_pool_free(gpu->pool);
    free(gpu);
}

static bool finish(bq_engine *engine) {
    bq_gpu *gpu = bq_gpu_of(engine);
    const char *fault = gpu->driver->finish(gpu->stream);
    gpu->progress++;
    return passed(fault);
}

static void copy(bq_engine *engine, void *to, const void *from, size_t bytes) {
    if (bytes && to != from) bq_gpu_of(engine)->driver->copy(bq_gpu_of(engine)->stream, to, from, bytes);
}

static void clear(bq_engine *engine, void *memory, size_t bytes) {
    if (bytes) bq_gpu_of(engine)->driver->clear(bq_gpu_of(engine)->stream, memory, bytes);
}

static uint64_t progress(const bq_engine *engine) { return bq_gpu_of(engine)->progress; }

const bq_backend bq_cuda_backend = {
    .measure = measure,
    .open = open_gpu,
    .close = close_gpu,
    .load_matrix = bq_gpu_load_matrix,
    .load_floats = bq_gpu_load_floats,
    .begin = bq_gpu_begin,
    .run = bq_gpu_run,
    .finish = finish,
    .copy = copy,
    .clear = clear,
    .embed = bq_gpu_embed,
    .multiply = bq_gpu_multiply,
    .mix = {[BQ_ATTENTION] = bq_gpu_attend, [BQ_DELTA_NET] = bq_gpu_delta_net},
    .store_keys = bq_gpu_store_keys,
    .keep_hidden = bq_gpu_keep_hidden,
    .gather = bq_gpu_gather,
    .move_cells = bq_gpu_move_cells,
    .progress = progress,
};
