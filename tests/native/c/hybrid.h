// The two kinds of layer in the C tests' small hybrid models.
#pragma once

#include "bonsaiq.h"

static inline bq_layer_spec hybrid_layer(bq_mixer mixer, int head_size, int ffn_width, bq_rope_spec rope) {
    return (bq_layer_spec){
        .mixer = mixer,
        .attention = {.heads = 4, .kv_heads = 2, .head_size = head_size, .rope = rope, .gated = true, .qk_norm = true},
        .delta_net = {.key_heads = 2, .value_heads = 4, .head_size = head_size, .conv_kernel = 4},
        .ffn = {.width = ffn_width, .activation = BQ_SILU},
        .norm.epsilon = 1e-6f,
        .residual_scale = 1};
}

static inline bq_architecture two_layers(const bq_layer_spec *layers, int width, int vocab_size, int hadamard_block) {
    return (bq_architecture){.width = width,
                             .vocab_size = vocab_size,
                             .layer_count = 2,
                             .layers = layers,
                             .output_norm = layers->norm,
                             .embedding_scale = 1,
                             .logit_scale = 1,
                             .hadamard_block = hadamard_block};
}

static const bq_layers TRUNK = {0, 2};
