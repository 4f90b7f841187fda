#include "model/limits.h"

#include <math.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "model/delta_state.h"
#include "model/layer.h"

// Far above any real model's, and low enough that no width overflows 32 bits and no buffer's size 64.
enum { MAX_LAYERS = 4096, MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_VOCABULARY = 1 << 24, MAX_ROWS = 1 << 16 };
enum { MAX_THREADS = 1024, MAX_STATES = 1 << 16, MAX_WINDOW = 1 << 24, MAX_DELTA_HEAD_SIZE = 256 };

static bool within(const char *what, int value, int step, int most) {
    if (value >= step && value <= most && value % step == 0) return true;
    if (step == 1) return bq_fail("%s is %d, but must be from 1 to %d", what, value, most);
    return bq_fail("%s is %d, but must be a multiple of %d, from %d to %d", what, value, step, step, most);
}

static bool at_least(const char *what, double value, double least) {
    return (value >= least && isfinite(value)) || bq_fail("%s is %g, which is out of range", what, value);
}

static bool is_scale(const char *what, float value) { return at_least(what, value, 0x1p-126); }

static bool none_or_within(const char *what, int value, int step, int most) {
    return !value || within(what, value, step, most);
}

static bool is_activation(bq_activation activation, bool gated) {
    return (activation < BQ_ACTIVATIONS && (gated || activation != BQ_CLAMPED_SWIGLU)) ||
           bq_fail("activation %d is unknown, or needs a gate", (int)activation);
}

static bool check_both_ways(const bq_attention_spec *a) {
    if (a->gated || a->qk_norm || a->window || a->sinks || a->query_growth || a->value_norm || a->values_from_keys ||
        a->shares_kv)
        return bq_fail("attention that goes both ways takes only biases, RoPE and a scale");
    return within("the head size", a->head_size, 2, BQ_MAX_HEAD_SIZE / 2) &&
           within("the keys' width", bq_kv_width(a), BQ_PANEL_ROWS, MAX_WIDTH);
}

static bool check_attention(const bq_attention_spec *a) {
    return within("the number of KV heads", a->kv_heads, 1, MAX_HEADS) &&
           within("the number of heads", a->heads, a->kv_heads, MAX_HEADS) &&
           (a->both_ways ? check_both_ways(a) : within("the head size", a->head_size, BQ_Q8_GROUP, BQ_MAX_HEAD_SIZE)) &&
           none_or_within("the number of rotary dimensions", a->rope.dimensions, 2 << a->rope.grid, a->head_size) &&
           at_least("the rotary base", a->rope.base, 1) && at_least("the attention scale", a->score_scale, 0) &&
           none_or_within("the window", a->window, 1, MAX_WINDOW) &&
           at_least("the queries' growth", a->query_growth, 0) &&
           (!a->query_growth || within("the period of the queries' growth", a->growth_period, 1, INT32_MAX));
}

static bool check_delta_net(const bq_delta_net_spec *d) {
    return within("the number of DeltaNet key heads", d->key_heads, 1, MAX_HEADS) &&
           within("the number of DeltaNet value heads", d->value_heads, d->key_heads, MAX_HEADS) &&
           within("the DeltaNet head size", d->head_size, BQ_DELTA_STRIP, MAX_DELTA_HEAD_SIZE) &&
           within("the convolution's length", d->conv_kernel, 1, BQ_MAX_CONV_TAPS) &&
           ((d->conv_kernel > 1 && d->value_heads > 1) ||
            bq_fail("DeltaNet needs at least two value heads and two taps"));
}

static bool check_mixer(const bq_layer_spec *layer) {
    switch (layer->mixer) {
    case BQ_ATTENTION: return check_attention(&layer->attention);
    case BQ_DELTA_NET: return check_delta_net(&layer->delta_net);
    case BQ_SHORT_CONV:
        return within("the convolution's length", layer->short_conv.conv_kernel, 1, BQ_MAX_CONV_TAPS) &&
               (layer->short_conv.conv_kernel > 1 || bq_fail("a convolution needs at least two taps"));
    default: return bq_fail("unknown mixer %d", (int)layer->mixer);
    }
}

static bool check_experts(const bq_layer_spec *layer) {
    const bq_experts_spec *e = &layer->experts;
    if (!(within("the number of experts", e->count, 1, BQ_MAX_EXPERTS) &&
          within("the number of experts in use", e->used, 1, bq_min(e->count, BQ_MAX_USED_EXPERTS)) &&
          within("the experts' width", e->width, BQ_PANEL_ROWS, MAX_WIDTH) &&
          none_or_within("the shared expert's width", layer->ffn.width, BQ_PANEL_ROWS, MAX_WIDTH) &&
          is_activation(e->activation, true) && is_scale("the experts' scale", e->weight_scale) &&
          at_least("the epsilon of the experts' sum", e->sum_epsilon, 0)))
        return false;
    if (e->choice_bias && !e->sigmoid) return bq_fail("only a sigmoid router takes a bias for its choice");
    if (e->shared_gate && (!layer->ffn.width || e->bias))
        return bq_fail("a shared expert's gate needs that expert, and a router without a bias");
    return !e->own_norms || (layer->ffn.width && layer->norm_place == BQ_NORM_AROUND) ||
           bq_fail("experts with their own norms need a shared expert, and norms around the FFN");
}

static bool goes_both_ways(const bq_layer_spec *layer) {
    return layer->mixer == BQ_ATTENTION && layer->attention.both_ways;
}

static bool check_layer(const bq_layer_spec *layer) {
    if (layer->norm_place >= BQ_NORM_PLACES) return bq_fail("unknown place of norms %d", (int)layer->norm_place);
    const int step = goes_both_ways(layer) ? 1 : BQ_Q8_GROUP;
    return (layer->experts.count ? check_experts(layer)
                                 : within("the feed-forward width", layer->ffn.width, step, MAX_WIDTH)) &&
           is_activation(layer->ffn.activation, !layer->ffn.ungated) &&
           at_least("the norm's epsilon", layer->norm.epsilon, 0) &&
           is_scale("the residual scale", layer->residual_scale) && check_mixer(layer);
}

static bool check_projection(const bq_projection_spec *p) {
    return within("a projection's input width", p->inputs, p->norm.epsilon ? BQ_Q8_GROUP : 1, MAX_WIDTH) &&
           within("a projection's output width", p->outputs, 1, MAX_WIDTH) && is_activation(p->activation, false);
}

static bool check_embeddings(const bq_architecture *a) {
    return none_or_within("the vocabulary's size", a->vocab_size, 1, MAX_VOCABULARY) &&
           is_scale("the embedding scale", a->embedding_scale) &&
           none_or_within("the number of positions", a->position_rows, 1, MAX_VOCABULARY) &&
           none_or_within("the first position", a->first_position, 1, a->position_rows) &&
           none_or_within("the number of token types", a->type_rows, 1, MAX_VOCABULARY) &&
           none_or_within("the width of a layer's input", a->layer_input_width, BQ_Q8_GROUP,
                          MAX_WIDTH / a->layer_count) &&
           (a->vocab_size || !a->layer_input_width || bq_fail("inputs by layer need a vocabulary"));
}

static bool check_draft_head(const bq_architecture *a) {
    bool hybrid = false;
    for (int l = 0; l < a->layer_count; l++) hybrid |= a->layers[l].mixer == BQ_DELTA_NET;
    const bq_layer_spec *head = &a->layers[a->layer_count];
    return (hybrid && bq_has_pages(head) && !head->attention.values_from_keys && head->norm_place != BQ_NORM_AFTER &&
            a->layers[a->layer_count - 1].norm_place != BQ_NORM_AFTER && a->vocab_size && !a->layer_input_width &&
            !a->embedding_norm.epsilon) ||
           bq_fail("an MTP head must be a plain attention layer of a hybrid model");
}

bool bq_check_architecture(const bq_architecture *a) {
    if (!(within("the number of layers", a->layer_count, 1, MAX_LAYERS) &&
          within("the model's width", a->width, BQ_Q8_GROUP, MAX_WIDTH) && check_embeddings(a) &&
          at_least("the norm's epsilon", a->output_norm.epsilon, 0) && is_scale("the logit scale", a->logit_scale) &&
          at_least("the logits' cap", a->logit_cap, 0)))
        return false;
    for (int l = 0; l < a->layer_count + a->draft_head; l++) {
        if (!check_layer(&a->layers[l])) return false;
        if (goes_both_ways(&a->layers[l]) != goes_both_ways(a->layers))
            return bq_fail("attention goes both ways in every layer or in none");
    }
    for (int p = 0; p < BQ_MAX_PROJECTIONS; p++)
        if (a->projections[p].inputs && !check_projection(&a->projections[p])) return false;
    return !a->draft_head || check_draft_head(a);
}

bool bq_check_capacity(const bq_capacity *c) {
    if (c->kv_type > BQ_KV_F16) return bq_fail("unknown KV type %d", (int)c->kv_type);
    if (c->states < 0 || c->states > MAX_STATES || c->max_draft_rows < 0 || c->max_draft_rows > MAX_ROWS)
        return bq_fail("%d states, or %d rows of drafts, are out of range", c->states, c->max_draft_rows);
    return within("the number of threads", c->threads, 1, MAX_THREADS) &&
           within("the number of rows in a step", c->max_rows, 1, MAX_ROWS) &&
           within("the number of rows of logits", c->max_logit_rows, 1, c->max_rows);
}

bool bq_check_layers(bq_layers layers, int count) {
    return (layers.first >= 0 && layers.first < layers.end && layers.end <= count) ||
           bq_fail("layers %d up to %d are not a range of the %d that there are", layers.first, layers.end, count);
}
