// An engine's life: laying out its layers, sizing its memory, taking that and freeing it.
#include "model/setup.h"

#include <math.h>
#include <stdlib.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "model/delta_state.h"
#include "model/kv.h"
#include "model/limits.h"
#include "model/ring.h"
#include "model/rope.h"

// The widest rows that any layer puts in `projected`, `mixed`, `hidden` and `branch`, and gives a product.
typedef struct {
    int projected, mixed, hidden, branch, input;
} widths;

static bool same_rope(const bq_attention_kind *a, const bq_attention_kind *b) {
    const bq_rope_spec *p = &a->spec->rope, *q = &b->spec->rope;
    return p->dimensions == q->dimensions && p->magnitude == q->magnitude && p->grid == q->grid &&
           p->ignores_rope_freqs == q->ignores_rope_freqs && !memcmp(p->sections, q->sections, sizeof p->sections) &&
           !memcmp(a->frequencies, b->frequencies, sizeof a->frequencies);
}

static bool same_heads(const bq_attention_spec *a, const bq_attention_spec *b) {
    return a->kv_heads == b->kv_heads && a->head_size == b->head_size && a->window == b->window;
}

static bool same_kind(const bq_attention_kind *a, const bq_attention_kind *b) {
    return a->spec->heads == b->spec->heads && same_heads(a->spec, b->spec) && same_rope(a, b);
}

static bool find_kind(bq_engine *engine, bq_layer *layer) {
    const bq_attention_kind own = bq_attention_kind_of(&layer->spec.attention);
    int k = 0;
    while (k < engine->kind_count && !same_kind(&engine->kinds[k], &own)) k++;
    if (k == BQ_MAX_ATTENTION_KINDS)
        return bq_fail("the attention layers have more than %d kinds of head, window or RoPE", k);
    if (k == engine->kind_count) engine->kinds[engine->kind_count++] = own;
    layer->attention_kind = k;
    return true;
}

static bool share_kv(const bq_engine *engine, bq_layer *layer) {
    for (int l = (int)(layer - engine->layers) - 1; l >= 0; l--) {
        const bq_layer *holder = &engine->layers[l];
        if (!bq_keeps_kv(&holder->spec) || holder->spec.attention.window != layer->spec.attention.window) continue;
        layer->kv_at = holder->kv_at;
        if (same_heads(&holder->spec.attention, &layer->spec.attention)) return true;
        break;
    }
    return bq_fail("layer %d shares KV, but no earlier one has KV of its window and heads",
                   (int)(layer - engine->layers));
}

static void reserve(bq_arena *buffer, size_t bytes) {
    if (bytes > buffer->capacity) buffer->capacity = bytes;
}

static void add_state(bq_layer *layer, size_t bytes, size_t exported_bytes) {
    layer[1].state_at += bytes, layer[1].exported_at += exported_bytes;
}

// Each of these three moves the next layer's parts past this one's, and returns the widths that its mixer needs.
static widths lay_out_attention(const bq_capacity *capacity, bq_layer *layer) {
    bq_attention_spec *a = &layer->spec.attention;
    if (!a->score_scale) a->score_scale = 1 / sqrtf((float)a->head_size);
    layer->mixer_inputs = a->shares_kv ? BQ_KEY : a->values_from_keys ? BQ_VALUE : BQ_ATTENTION_INPUTS;
    layer->key_bytes = bq_kv_key_bytes(capacity->kv_type, a->head_size);
    layer->tile_bytes = bq_kv_tile_bytes(capacity->kv_type, a->head_size);
    layer->kv_at = a->window ? layer->state_at : layer->page_at;
    layer->ring_pages = a->window ? bq_pages_touched(a->window - 1 + capacity->max_rows) : 0;
    const size_t bytes = a->kv_heads * layer->tile_bytes;
    if (bq_has_pages(&layer->spec)) layer[1].page_at += bytes;
    if (bq_has_ring(&layer->spec)) add_state(layer, layer->ring_pages * bytes, bq_exported_ring_pages(a) * bytes);
    return (widths){.projected = bq_query_width(a) + 2 * bq_kv_width(a), .mixed = bq_attention_width(a)};
}

static widths lay_out_delta_net(const bq_capacity *capacity, bq_layer *layer) {
    const bq_delta_net_spec *d = &layer->spec.delta_net;
    const size_t channels = bq_conv_channels(d), heads = d->value_heads;
    const size_t bytes = sizeof(float) * (heads * d->head_size * d->head_size + (d->conv_kernel - 1) * channels);
    layer->mixer_inputs = BQ_DELTA_INPUTS;
    add_state(layer, bytes, bytes);
    layer[1].log_at +=
        sizeof(float) * capacity->max_draft_rows * (heads * bq_delta_change_floats(d->head_size) + channels);
    return (widths){.projected = (int)channels + bq_delta_width(d) + 2 * bq_padded_rows(d->value_heads),
                    .mixed = bq_delta_width(d)};
}

static widths lay_out_short_conv(const bq_engine *engine, bq_layer *layer) {
    const int width = engine->architecture.width;
    const size_t row_bytes = sizeof(float) * width, bytes = (layer->spec.short_conv.conv_kernel - 1) * row_bytes;
    layer->mixer_inputs = 1;
    add_state(layer, bytes, bytes);
    layer[1].log_at += engine->capacity.max_draft_rows * row_bytes;
    return (widths){.projected = 3 * width, .mixed = width};
}

static bool lay_out_layer(bq_engine *engine, bq_layer *layer, widths *most) {
    const bq_layer_spec *spec = &layer->spec;
    const widths own = spec->mixer == BQ_ATTENTION   ? lay_out_attention(&engine->capacity, layer)
                       : spec->mixer == BQ_DELTA_NET ? lay_out_delta_net(&engine->capacity, layer)
                                                     : lay_out_short_conv(engine, layer);
    const int ffn_width = bq_padded_rows(spec->ffn.width), scores = bq_padded_rows(spec->experts.count) + BQ_PANEL_ROWS;
    most->projected = bq_max(most->projected, own.projected);
    most->mixed = bq_max(most->mixed, bq_max(own.mixed, scores));
    most->hidden = bq_max(most->hidden, ffn_width << !spec->ffn.ungated);
    most->input = bq_max(most->input, bq_max(own.mixed, bq_max(ffn_width, spec->experts.width)));
    if (spec->norm_place == BQ_NORM_AROUND) most->branch = engine->architecture.width;
    if (spec->experts.count) engine->most_used_experts = bq_max(engine->most_used_experts, spec->experts.used);
    if (spec->mixer != BQ_ATTENTION) return true;
    engine->both_ways = spec->attention.both_ways;
    if (bq_has_ring(spec)) reserve(&engine->buffers[BQ_SPARE_RING], layer[1].state_at - layer->state_at);
    return find_kind(engine, layer) && (!spec->attention.shares_kv || share_kv(engine, layer));
}

static bool lay_out_layers(bq_engine *engine, const bq_layer_spec *specs, widths *most) {
    const bq_architecture *a = &engine->architecture;
    // The MTP head borrows `projected` for its two input halves, and `mixed` for their product. The layers' inputs
    // borrow `branch` and `projected`.
    *most = (widths){.projected = bq_max(2 * a->width, a->layer_count * a->layer_input_width),
                     .mixed = a->width,
                     .branch = a->layer_input_width ? a->width : 0,
                     .input = bq_max(2 * a->width, a->layer_input_width)};
    bq_layer *layer = engine->layers;
    for (int l = 0; l < bq_all_layers(a); l++, layer++) {
        layer[1] = *layer;
        layer->spec = specs[l];
        if (!lay_out_layer(engine, layer, most)) return false;
    }
    const size_t hidden_bytes = a->draft_head * a->width * sizeof(float); // see model/state.h
    add_state(layer - 1, hidden_bytes, hidden_bytes);
    layer->log_at += (engine->capacity.max_draft_rows + 1) * hidden_bytes;
    engine->sizes =
        (bq_sizes){.page_bytes = layer->page_at, .state_bytes = layer->state_at, .draft_log_bytes = layer->log_at};
    return true;
}

static bq_rows size_rows(bq_arena *buffer, int count, int width) {
    if (width) reserve(buffer, count * bq_pitch(width) * sizeof(float));
    return (bq_rows){.pitch = bq_pitch(width)};
}

// A projection borrows `mixed` for its input and `projected` for its output, with pitches of its own.
static void size_projections(bq_engine *engine) {
    const int rows = bq_max(4, bq_min(engine->capacity.max_rows, BQ_PROJECTION_ROWS));
    for (int p = 0; p < BQ_MAX_PROJECTIONS; p++) {
        const bq_projection_spec *spec = &engine->architecture.projections[p];
        size_rows(&engine->buffers[BQ_MIXED], rows, spec->inputs);
        size_rows(&engine->buffers[BQ_FORMS], rows, spec->inputs);
        size_rows(&engine->buffers[BQ_PROJECTED], rows, spec->outputs);
        engine->widest_input = bq_max(engine->widest_input, bq_padded_rows(spec->inputs));
    }
}

static size_t choice_count(const bq_engine *engine) {
    return (size_t)bq_all_layers(&engine->architecture) * engine->capacity.max_rows * engine->most_used_experts;
}

static bool size_scratch(bq_engine *engine, widths most) {
    const bq_architecture *a = &engine->architecture;
    const int rows = engine->capacity.max_rows;
    bq_arena *buffers = engine->buffers;
    engine->widest_input = most.input;
    engine->residual = size_rows(&buffers[BQ_RESIDUAL], rows, a->width);
    engine->projected =
        size_rows(&buffers[BQ_PROJECTED], rows, bq_max(most.projected, engine->both_ways ? 0 : most.hidden));
    engine->hidden = engine->both_ways ? size_rows(&buffers[BQ_HIDDEN], rows, most.hidden) : engine->projected;
    engine->mixed = size_rows(&buffers[BQ_MIXED], rows, most.mixed);
    engine->branch = size_rows(&buffers[BQ_BRANCH], rows, most.branch);
    engine->layer_inputs = size_rows(&buffers[BQ_LAYER_INPUTS], rows, (a->layer_count + 1) * a->layer_input_width);
    engine->logits =
        size_rows(&buffers[BQ_LOGITS], engine->capacity.max_logit_rows, a->vocab_size * bq_has_output_norm(engine));
    // Only the residual stream feeds several matrices at once. Four rows of floats have room for a whole tile of bytes.
    for (int i = 0; i < BQ_MAX_SHARED_INPUTS; i++)
        size_rows(&buffers[BQ_FORMS + i], bq_max(rows, 4), i ? a->width : most.input);
    size_projections(engine);
    if (!engine->backend->measure(engine, &buffers[BQ_BACKEND_SCRATCH].capacity)) return false;
    engine->sizes.scratch_bytes = choice_count(engine) * sizeof *engine->choices;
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
    const size_t counts = states * (1 + layers) + layers + 1;
    if (!(engine->logged_drafts = calloc(counts + choice_count(engine), sizeof(int)))) return bq_fail("out of memory");
    engine->state_positions = engine->logged_drafts + states;
    engine->routed_rows = engine->state_positions + states * layers;
    engine->choices = engine->logged_drafts + counts;
    if (!(size_pool(&buffers[BQ_PAGES], capacity->pages, engine->sizes.page_bytes) &&
          size_pool(&buffers[BQ_STATES], capacity->states, engine->sizes.state_bytes) &&
          size_pool(&buffers[BQ_DRAFT_LOGS], capacity->drafting_states, engine->sizes.draft_log_bytes) &&
          bq_arena_open(&engine->weights, capacity->weight_bytes + sign_bytes(engine)) &&
          engine->backend->open(engine)))
        return false;
    engine->residual.values = (float *)buffers[BQ_RESIDUAL].base;
    engine->projected.values = (float *)buffers[BQ_PROJECTED].base;
    engine->mixed.values = (float *)buffers[BQ_MIXED].base;
    engine->hidden.values = (float *)buffers[engine->both_ways ? BQ_HIDDEN : BQ_PROJECTED].base;
    engine->branch.values = (float *)buffers[BQ_BRANCH].base;
    engine->layer_inputs.values = (float *)buffers[BQ_LAYER_INPUTS].base;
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
                        .state_bytes = end->exported_at - first->exported_at,
                        .draft_log_bytes = end->log_at - first->log_at};
    return true;
}

bool bq_engine_chosen_experts(const bq_engine *engine, int32_t layer, const int32_t **ids, int32_t *rows,
                              int32_t *used) {
    if (layer < 0 || layer >= bq_all_layers(&engine->architecture) || !engine->layers[layer].spec.experts.count)
        return bq_fail("layer %d has no experts", layer);
    *ids = bq_choices(engine, &engine->layers[layer]);
    *rows = engine->routed_rows[layer], *used = engine->layers[layer].spec.experts.used;
    return true;
}

uint64_t bq_engine_progress(const bq_engine *engine) { return engine->backend->progress(engine); }

void bq_engine_use_threads(bq_engine *engine, int32_t threads) {
    if (engine->backend->use_threads) engine->backend->use_threads(engine, threads);
}

double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage) {
    return stage < BQ_STAGES ? engine->stage_seconds[stage] : 0;
}

const char *bq_engine_instruction_set(const bq_engine *engine) { return engine->capacity.instruction_set; }
