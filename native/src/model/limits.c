#include "model/limits.h"

#include <math.h>

#include "core/handle.h"
#include "model/delta_state.h"
#include "model/layer.h"

// Far above any real model's, and low enough that no width overflows 32 bits and no buffer's size 64.
enum { MAX_LAYERS = 4096, MAX_WIDTH = 1 << 20, MAX_HEADS = 1024, MAX_VOCABULARY = 1 << 24, MAX_ROWS = 1 << 14 };
enum { MAX_THREADS = 1024, MAX_STATES = 1 << 16 };

static bool within(const char *what, int value, int step, int most) {
    if (value >= step && value <= most && value % step == 0) return true;
    if (step == 1) return bq_fail("%s is %d, but must be from 1 to %d", what, value, most);
    return bq_fail("%s is %d, but must be a multiple of %d, from %d to %d", what, value, step, step, most);
}

static bool at_least(const char *what, double value, double least) {
    return (value >= least && isfinite(value)) || bq_fail("%s is %g, which is out of range", what, value);
}

static bool is_scale(const char *what, float value) { return at_least(what, value, 0x1p-126); }

static bool check_attention(const bq_attention_spec *a) {
    return within("the number of KV heads", a->kv_heads, 1, MAX_HEADS) &&
           within("the number of heads", a->heads, a->kv_heads, MAX_HEADS) &&
           within("the head size", a->head_size, BQ_Q8_GROUP, BQ_MAX_HEAD_SIZE) &&
           within("the number of rotary dimensions", a->rope.dimensions, 2, a->head_size) &&
           at_least("the rotary base", a->rope.base, 1) && at_least("the attention scale", a->score_scale, 0);
}

static bool check_delta_net(const bq_delta_net_spec *d) {
    return within("the number of DeltaNet key heads", d->key_heads, 1, MAX_HEADS) &&
           within("the number of DeltaNet value heads", d->value_heads, d->key_heads, MAX_HEADS) &&
           within("the DeltaNet head size", d->head_size, BQ_DELTA_STRIP, BQ_MAX_HEAD_SIZE) &&
           within("the convolution's length", d->conv_kernel, 1, BQ_MAX_CONV_TAPS) &&
           ((d->conv_kernel > 1 && d->value_heads > 1) ||
            bq_fail("DeltaNet needs at least two value heads and two taps"));
}

static bool check_layer(const bq_layer_spec *layer) {
    if (layer->mixer >= BQ_MIXERS || layer->ffn.activation >= BQ_ACTIVATIONS)
        return bq_fail("unknown mixer %d or activation %d", (int)layer->mixer, (int)layer->ffn.activation);
    return within("the feed-forward width", layer->ffn.width, BQ_Q8_GROUP, MAX_WIDTH) &&
           at_least("the norm's epsilon", layer->norm.epsilon, 0) &&
           is_scale("the residual scale", layer->residual_scale) &&
           (layer->mixer == BQ_ATTENTION ? check_attention(&layer->attention) : check_delta_net(&layer->delta_net));
}

bool bq_check_architecture(const bq_architecture *a) {
    if (!(within("the number of layers", a->layer_count, 1, MAX_LAYERS) &&
          within("the model's width", a->width, BQ_Q8_GROUP, MAX_WIDTH) &&
          within("the vocabulary's size", a->vocab_size, 1, MAX_VOCABULARY) &&
          at_least("the norm's epsilon", a->output_norm.epsilon, 0) &&
          is_scale("the embedding scale", a->embedding_scale) && is_scale("the logit scale", a->logit_scale)))
        return false;
    bool hybrid = false;
    for (int l = 0; l < a->layer_count + a->draft_head; l++) {
        if (!check_layer(&a->layers[l])) return false;
        hybrid |= a->layers[l].mixer == BQ_DELTA_NET;
    }
    return !a->draft_head || (hybrid && a->layers[a->layer_count].mixer == BQ_ATTENTION) ||
           bq_fail("an MTP head must be an attention layer of a hybrid model");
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
