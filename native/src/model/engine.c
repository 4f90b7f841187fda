// An engine's life: checking its geometry, sizing its memory, making it and freeing it.
#include <math.h>

#include "backends/cuda/gpu.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "model/kv.h"
#include "model/state.h"
#include "model/step.h"

// Far above any real model's, and low enough that no width overflows 32 bits and no buffer's size 64.
enum { MAX_LAYERS = 4096, MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_VOCABULARY = 1 << 24, MAX_ROWS = 1 << 14 };
enum { MAX_THREADS = 1024, MAX_STATES = 1 << 16 };

static bool within(const char *what, int value, int step, int most) {
    if (value >= step && value <= most && value % step == 0) return true;
    if (step == 1) return bq_fail("%s is %d, but must be from 1 to %d", what, value, most);
    return bq_fail("%s is %d, but must be a multiple of %d, from %d to %d", what, value, step, step, most);
}

static int count_recurrent(const bq_architecture *a) {
    int count = 0;
    for (int l = 0; l < a->layers; l++) count += a->recurrent[l];
    return count;
}

static bool check_architecture(const bq_architecture *a) {
    if (!(a->norm_epsilon >= 0 && isfinite(a->norm_epsilon) && a->rope_base >= 1 && isfinite(a->rope_base)))
        return bq_fail("the norm's epsilon (%g) or the rotary base (%g) is out of range", a->norm_epsilon,
                       a->rope_base);
    bool sound = within("the number of layers", a->layers, 1, MAX_LAYERS) &&
                 within("the model's width", a->width, BQ_Q8_GROUP, MAX_WIDTH) &&
                 within("the feed-forward width", a->ffn_width, BQ_Q8_GROUP, MAX_WIDTH) &&
                 within("the vocabulary's size", a->vocab_size, 1, MAX_VOCABULARY) &&
                 within("the number of KV heads", a->kv_heads, 1, MAX_HEADS) &&
                 within("the number of heads", a->heads, a->kv_heads, MAX_HEADS) &&
                 within("the head size", a->head_size, BQ_Q8_GROUP, BQ_MAX_HEAD_SIZE) &&
                 within("the number of rotary dimensions", a->rope_dimensions, 2, a->head_size);
    if (a->draft_head && sound && !count_recurrent(a)) return bq_fail("only a hybrid model can have an MTP head");
    if (!sound || !count_recurrent(a)) return sound;
    return within("the number of DeltaNet key heads", a->delta_key_heads, 1, MAX_HEADS) &&
           within("the number of DeltaNet value heads", a->delta_value_heads, a->delta_key_heads, MAX_HEADS) &&
           within("the DeltaNet head size", a->delta_head_size, BQ_DELTA_STRIP, BQ_MAX_HEAD_SIZE) &&
           within("the convolution's length", a->conv_taps, 1, BQ_MAX_CONV_TAPS) &&
           ((a->conv_taps > 1 && a->delta_value_heads > 1) ||
            bq_fail("DeltaNet needs at least two value heads and two taps"));
}

static bool check_capacity(const bq_capacity *c) {
    if (c->kv_type > BQ_KV_F16) return bq_fail("unknown KV type %d", (int)c->kv_type);
    if (c->states < 0 || c->states > MAX_STATES || c->max_draft_rows < 0 || c->max_draft_rows > MAX_ROWS)
        return bq_fail("%d states, or %d rows of drafts, are out of range", c->states, c->max_draft_rows);
    return within("the number of threads", c->threads, 1, MAX_THREADS) &&
           within("the number of rows in a step", c->max_rows, 1, MAX_ROWS) &&
           within("the number of rows of logits", c->max_logit_rows, 1, c->max_rows);
}

// So that sizes need not ask whether the DeltaNet fields mean anything.
static bq_architecture without_unused_fields(const bq_architecture *architecture) {
    bq_architecture a = *architecture;
    if (!count_recurrent(&a)) a.delta_key_heads = a.delta_value_heads = a.delta_head_size = a.conv_taps = 0;
    a.recurrent = NULL;
    return a;
}

bool bq_measure(const bq_architecture *architecture, const bq_capacity *capacity, bq_sizes *sizes) {
    if (!check_architecture(architecture) || !check_capacity(capacity)) return false;
    const size_t recurrent = count_recurrent(architecture);
    const bq_architecture a = without_unused_fields(architecture);
    *sizes = (bq_sizes){
        .page_bytes = (bq_all_layers(&a) - recurrent) * a.kv_heads * bq_kv_tile_bytes(capacity->kv_type, a.head_size),
        .state_bytes = bq_state_bytes(&a, recurrent),
        .draft_log_bytes = bq_draft_log_bytes(&a, recurrent, capacity->max_draft_rows),
        .scratch_bytes = capacity->threads * bq_step_workspace_bytes(&a, capacity) +
                         MAX_STATES * sizeof(bq_state_mark) + bq_step_scratch_bytes(&a, capacity),
    };
    if (!capacity->gpu) return true;
    sizes->scratch_bytes = bq_gpu_scratch_bytes(&a, capacity);
    return bq_gpu_supports(&a);
}

static bool open_pool(bq_arena *arena, int32_t count, uint64_t each_bytes) {
    size_t bytes;
    if (count < 0 || __builtin_mul_overflow((uint64_t)count, each_bytes, &bytes))
        return bq_fail("cannot map %d blocks of %llu bytes", count, (unsigned long long)each_bytes);
    return bq_arena_open(arena, bytes);
}

static bool open_on_cpu(bq_engine *engine) {
    const bq_capacity *capacity = &engine->capacity;
    engine->workspace_bytes = bq_step_workspace_bytes(&engine->architecture, capacity);
    return open_pool(&engine->pages, capacity->pages, engine->sizes.page_bytes) &&
           open_pool(&engine->states, capacity->states, engine->sizes.state_bytes) &&
           open_pool(&engine->draft_logs, capacity->drafting_states, engine->sizes.draft_log_bytes) &&
           bq_arena_open(&engine->scratch, engine->sizes.scratch_bytes) &&
           (engine->workspaces = bq_arena_take(&engine->scratch, capacity->threads * engine->workspace_bytes));
}

static bool open_on_gpu(bq_engine *engine) {
    return bq_gpu_open(engine) && bq_arena_open(&engine->scratch, engine->capacity.states * sizeof *engine->marks);
}

static bool acquire(bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    const bq_capacity *capacity = &engine->capacity;
    const size_t sign_bytes = sizeof(float) * (3 * a->width + a->ffn_width + bq_attention_width(a) + bq_delta_width(a));
    return bq_arena_open(&engine->weights, capacity->weight_bytes + sign_bytes) &&
           (capacity->gpu ? open_on_gpu : open_on_cpu)(engine) &&
           (engine->marks = bq_arena_take(&engine->scratch, capacity->states * sizeof *engine->marks)) &&
           (engine->pool = bq_pool_new(capacity->threads));
}

bq_engine *bq_engine_new(const bq_architecture *architecture, const bq_capacity *capacity) {
    bq_sizes sizes;
    const bq_kernel_table *kernels = bq_kernels_named(capacity->instruction_set);
    if (!kernels || !bq_measure(architecture, capacity, &sizes)) return NULL;
    bq_engine *engine = bq_handle_new(sizeof *engine + bq_all_layers(architecture) * sizeof(bq_layer));
    if (!engine) return NULL;
    engine->architecture = without_unused_fields(architecture);
    engine->capacity = *capacity;
    engine->capacity.instruction_set = kernels->name;
    engine->sizes = sizes;
    engine->kernels = kernels;

    int of_kind[2] = {0};
    for (int l = 0; l < bq_all_layers(architecture); l++) {
        bq_layer *layer = &engine->layers[l];
        layer->recurrent = l < architecture->layers && architecture->recurrent[l];
        layer->index_of_kind = of_kind[layer->recurrent]++;
    }
    if (acquire(engine)) return engine;
    bq_engine_free(engine);
    return NULL;
}

void bq_engine_free(bq_engine *engine) {
    if (!engine) return;
    bq_gpu_close(engine->gpu);
    bq_pool_free(engine->pool);
    bq_arena_close(&engine->weights);
    bq_arena_close(&engine->scratch);
    bq_arena_close(&engine->pages);
    bq_arena_close(&engine->states);
    bq_arena_close(&engine->draft_logs);
    bq_handle_free(engine);
}

void bq_copy(bq_engine *engine, void *to, const void *from, size_t bytes) {
    if (engine->gpu)
        bq_gpu_copy(engine->gpu, to, from, bytes);
    else
        memmove(to, from, bytes);
}

uint64_t bq_engine_progress(const bq_engine *engine) {
    return engine->gpu ? bq_gpu_progress(engine->gpu) : bq_pool_runs(engine->pool);
}

double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage) {
    return stage < BQ_STAGES ? engine->stage_seconds[stage] : 0;
}

const char *bq_engine_instruction_set(const bq_engine *engine) { return engine->gpu ? "cuda" : engine->kernels->name; }
