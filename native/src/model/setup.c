// An engine's life: laying out its layers, sizing its memory, taking that and freeing it.
#include "model/setup.h"

#include <math.h>
#include <stdlib.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "model/delta_state.h"
#include "model/kv.h"
#include "model/limits.h"
#include "model/rope.h"

// The widest rows that any layer puts in `projected` and `mixed`, and gives a product.
typedef struct {
    int projected, mixed, input;
} widths;

static bool same_kind(const bq_attention_kind *a, const bq_attention_kind *b) {
    return a->spec->heads == b->spec->heads && a->spec->kv_heads == b->spec->kv_heads &&
           a->spec->head_size == b->spec->head_size && a->spec->rope.magnitude == b->spec->rope.magnitude &&
           !memcmp(a->frequencies, b->frequencies, sizeof a->frequencies);
}

static bool find_kind(bq_engine *engine, bq_layer *layer) {
    const bq_attention_kind own = bq_attention_kind_of(&layer->spec.attention);
    int k = 0;
    while (k < engine->kind_count && !same_kind(&engine->kinds[k], &own)) k++;
    if (k == BQ_MAX_ATTENTION_KINDS) return bq_fail("the attention layers have more than %d kinds of head or RoPE", k);
    if (k == engine->kind_count) engine->kinds[engine->kind_count++] = own;
    layer->attention_kind = k;
    return true;
}

// Each of these two moves the next layer's parts past this one's, and returns the widths that its mixer needs.
static widths lay_out_attention(const bq_capacity *capacity, bq_layer *layer) {
    bq_attention_spec *a = &layer->spec.attention;
    if (!a->score_scale) a->score_scale = 1 / sqrtf((float)a->head_size);
    layer->key_bytes = bq_kv_key_bytes(capacity->kv_type, a->head_size);
    layer->tile_bytes = bq_kv_tile_bytes(capacity->kv_type, a->head_size);
    layer[1].page_at += a->kv_heads * layer->tile_bytes;
    return (widths){.projected = bq_query_width(a) + 2 * bq_kv_width(a), .mixed = bq_attention_width(a)};
}

static widths lay_out_delta_net(const bq_capacity *capacity, bq_layer *layer) {
    const bq_delta_net_spec *d = &layer->spec.delta_net;
    const size_t channels = bq_conv_channels(d), heads = d->value_heads;
    layer[1].state_at += sizeof(float) * (heads * d->head_size * d->head_size + (d->conv_kernel - 1) * channels);
    layer[1].log_at +=
        sizeof(float) * capacity->max_draft_rows * (heads * bq_delta_change_floats(d->head_size) + channels);
    return (widths){.projected = (int)channels + bq_delta_width(d) + 2 * bq_padded_rows(d->value_heads),
                    .mixed = bq_delta_width(d)};
}

static bool lay_out_layers(bq_engine *engine, const bq_layer_spec *specs, widths *most) {
    const bq_architecture *a = &engine->architecture;
    // The MTP head borrows `projected` for its two input halves, and `mixed` for their product.
    *most = (widths){.projected = 2 * a->width, .mixed = a->width, .input = 2 * a->width};
    bq_layer *layer = engine->layers;
    for (int l = 0; l < bq_all_layers(a); l++, layer++) {
        layer[1] = *layer;
        layer->spec = specs[l];
        const bool attends = layer->spec.mixer == BQ_ATTENTION;
        if (attends && !find_kind(engine, layer)) return false;
        const widths own = (attends ? lay_out_attention : lay_out_delta_net)(&engine->capacity, layer);
        most->projected = bq_max(most->projected, bq_max(own.projected, 2 * layer->spec.ffn.width));
        most->mixed = bq_max(most->mixed, own.mixed);
        most->input = bq_max(most->input, bq_max(own.mixed, layer->spec.ffn.width));
    }
    const size_t hidden_bytes = a->draft_head * a->width * sizeof(float); // see model/state.h
    layer->state_at += hidden_bytes, layer->log_at += (engine->capacity.max_draft_rows + 1) * hidden_bytes;
    return bq_engine_part_sizes(engine, (bq_layers){0, bq_all_layers(a)}, &engine->sizes);
}

// The pitch is an odd number of cache lines, so that a column of many rows does not fall into a few cache sets.
static bq_rows size_rows(bq_arena *buffer, int count, int width) {
    const size_t pitch = bq_padded_rows(width) + BQ_LANES;
    buffer->capacity = count * pitch * sizeof(float);
    return (bq_rows){.pitch = pitch};
}

static bool size_scratch(bq_engine *engine, widths most) {
    const bq_architecture *a = &engine->architecture;
    const int rows = engine->capacity.max_rows;
    bq_arena *buffers = engine->buffers;
    engine->widest_input = most.input;
    engine->residual = size_rows(&buffers[BQ_RESIDUAL], rows, a->width);
    engine->projected = size_rows(&buffers[BQ_PROJECTED], rows, most.projected);
    engine->mixed = size_rows(&buffers[BQ_MIXED], rows, most.mixed);
    engine->logits = size_rows(&buffers[BQ_LOGITS], engine->capacity.max_logit_rows, a->vocab_size);
    // Only the residual stream feeds several matrices at once. Four rows of floats have room for a whole tile of bytes.
    for (int i = 0; i < BQ_MAX_SHARED_INPUTS; i++)
        size_rows(&buffers[BQ_FORMS + i], bq_max(rows, 4), i ? a->width : most.input);
    if (!engine->backend->measure(engine, &buffers[BQ_BACKEND_SCRATCH].capacity)) return false;
    for (int i = BQ_RESIDUAL; i < BQ_BUFFERS; i++) engine->sizes.scratch_bytes += buffers[i].capacity;
    return true;
}

bq_engine *bq_engine_plan(const bq_architecture *architecture, const bq_capacity *capacity, const bq_backend *backend) {
    if (!bq_check_architecture(architecture) || !bq_check_capacity(capacity)) return NULL;
    bq_engine *engine = bq_handle_new(sizeof *engine + (bq_all_layers(architecture) + 1) * sizeof(bq_layer));
    if (!engine) return NULL;
    engine->architecture = *architecture, engine->architecture.layers = NULL;
    engine->capacity = *capacity, engine->backend = backend;
    widths most;
    if (lay_out_layers(engine, architecture->layers, &most) && size_scratch(engine, most)) return engine;
    bq_engine_free(engine);
    return NULL;
}

static bool size_pool(bq_arena *pool, int32_t count, uint64_t each_bytes) {
    return (count >= 0 && !__builtin_mul_overflow((uint64_t)count, each_bytes, &pool->capacity)) ||
           bq_fail("cannot take %d blocks of %llu bytes", count, (unsigned long long)each_bytes);
}

// Room for a sign vector of each width that a product's input may have.
static size_t sign_bytes(const bq_engine *engine) { return sizeof(float) * BQ_MAX_SIGN_VECTORS * engine->widest_input; }

bool bq_engine_open(bq_engine *engine) {
    const bq_capacity *capacity = &engine->capacity;
    const size_t states = capacity->states, layers = engine->architecture.layer_count;
    bq_arena *buffers = engine->buffers;
    if (!(engine->logged_drafts = calloc(1 + states * (1 + layers), sizeof(int)))) return bq_fail("out of memory");
    engine->state_positions = engine->logged_drafts + states;
    if (!(size_pool(&buffers[BQ_PAGES], capacity->pages, engine->sizes.page_bytes) &&
          size_pool(&buffers[BQ_STATES], capacity->states, engine->sizes.state_bytes) &&
          size_pool(&buffers[BQ_DRAFT_LOGS], capacity->drafting_states, engine->sizes.draft_log_bytes) &&
          bq_arena_open(&engine->weights, capacity->weight_bytes + sign_bytes(engine)) &&
          engine->backend->open(engine)))
        return false;
    engine->residual.values = (float *)buffers[BQ_RESIDUAL].base;
    engine->projected.values = (float *)buffers[BQ_PROJECTED].base;
    engine->mixed.values = (float *)buffers[BQ_MIXED].base;
    engine->logits.values = (float *)buffers[BQ_LOGITS].base;
    return true;
}

void bq_engine_free(bq_engine *engine) {
    if (!engine) return;
    if (engine->device) engine->backend->close(engine);
    bq_arena_close(&engine->weights);
    free(engine->logged_drafts);
    bq_handle_free(engine);
}

bool bq_engine_part_sizes(const bq_engine *engine, bq_layers layers, bq_sizes *sizes) {
    if (!bq_check_layers(layers, bq_all_layers(&engine->architecture))) return false;
    const bq_layer *first = &engine->layers[layers.first], *end = &engine->layers[layers.end];
    *sizes = (bq_sizes){.page_bytes = end->page_at - first->page_at,
                        .state_bytes = end->state_at - first->state_at,
                        .draft_log_bytes = end->log_at - first->log_at};
    return true;
}

uint64_t bq_engine_progress(const bq_engine *engine) { return engine->backend->progress(engine); }

double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage) {
    return stage < BQ_STAGES ? engine->stage_seconds[stage] : 0;
}

const char *bq_engine_instruction_set(const bq_engine *engine) { return engine->capacity.instruction_set; }
