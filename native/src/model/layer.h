// A layer with its weights. Their addresses are the back end's.
#pragma once

#include "model/panels/matrix.h"

enum { BQ_MAX_CONV_TAPS = 8, BQ_MAX_EXPERTS = 1024, BQ_MAX_USED_EXPERTS = 64 };

// Attention sums a context in segments at fixed positions, and merges those in ascending order, on every back end.
enum { BQ_SEGMENT_TOKENS = 4 * BQ_PAGE_TOKENS };

// Matrices that share an input stand side by side, so that one product serves them all.
enum { BQ_QUERY, BQ_KEY, BQ_VALUE, BQ_ATTENTION_INPUTS };
enum { BQ_DELTA_QKV, BQ_DELTA_GATE, BQ_DELTA_ALPHA, BQ_DELTA_BETA, BQ_DELTA_INPUTS };
enum { BQ_FFN_GATE, BQ_FFN_UP, BQ_FFN_INPUTS };
enum { BQ_ROUTER, BQ_SHARED_GATE, BQ_ROUTER_INPUTS };
enum { BQ_MAX_SHARED_INPUTS = BQ_DELTA_INPUTS };

typedef struct {
    const float *weights;
    float epsilon;
    const float *bias; // only a LayerNorm has one
} bq_norm;

// A gated FFN or, if it lacks the gate, a plain one. Biases may be NULL.
typedef struct {
    bq_matrix in[BQ_FFN_INPUTS], out;
    const float *in_biases[BQ_FFN_INPUTS], *out_bias;
} bq_ffn;

typedef struct {
    bq_ffn all; // each matrix and bias has the first expert's rows, then the second's
    bq_matrix router[BQ_ROUTER_INPUTS];
    const float *router_bias, *choice_bias, *scales;
    bq_norm router_norm, input_norm, output_norm, shared_norm;
} bq_experts;

typedef struct {
    bq_layer_spec spec; // with `score_scale` filled in
    // Where its parts begin, in bytes; they end where the next layer's begin. A state is smaller once it is exported.
    size_t page_at, state_at, exported_at, log_at;
    bq_norm mixer_norm, ffn_norm, after_mixer_norm, after_ffn_norm;
    bq_matrix mixer_in[BQ_MAX_SHARED_INPUTS], mixer_out;
    int mixer_inputs;
    const float *mixer_bias;
    bq_ffn ffn;
    bq_experts experts;
    bq_matrix layer_input_gate, layer_input_out;
    bq_norm layer_input_norm;
    const float *output_scale; // in the host's memory

    int attention_kind;           // an index into the engine's `kinds`
    size_t tile_bytes, key_bytes; // see model/kv.h
    size_t kv_at;                 // in a page or, with a window, in a state; an earlier layer's if it is shared
    int ring_pages;               // 0 without a window
    bq_norm query_norm, key_norm;
    const float *biases[BQ_ATTENTION_INPUTS], *sinks;

    const float *conv; // [taps][channels]
    const float *decay_rate, *decay_bias;
    bq_norm delta_norm;
    bool regroups; // the value heads alternate, but `mixer_out` wants them grouped by key head
} bq_layer;

static inline bool bq_keeps_kv(const bq_layer_spec *spec) {
    return spec->mixer == BQ_ATTENTION && !spec->attention.both_ways && !spec->attention.shares_kv;
}
static inline bool bq_has_pages(const bq_layer_spec *spec) { return bq_keeps_kv(spec) && !spec->attention.window; }
static inline bool bq_has_ring(const bq_layer_spec *spec) { return bq_keeps_kv(spec) && spec->attention.window; }

// The widths that the mixers read and write.
static inline int bq_attention_width(const bq_attention_spec *a) { return a->heads * a->head_size; }
static inline int bq_query_width(const bq_attention_spec *a) { return bq_attention_width(a) << a->gated; }
static inline int bq_kv_width(const bq_attention_spec *a) { return a->kv_heads * a->head_size; }
static inline int bq_delta_width(const bq_delta_net_spec *d) { return d->value_heads * d->head_size; }
static inline int bq_conv_channels(const bq_delta_net_spec *d) {
    return 2 * d->key_heads * d->head_size + bq_delta_width(d);
}
