// A layer with its weights. Their addresses are the back end's.
#pragma once

#include "model/panels/matrix.h"

enum { BQ_MAX_HEAD_SIZE = 256, BQ_MAX_CONV_TAPS = 8 };

// Attention sums a context in segments at fixed positions, and merges those in ascending order, on every back end.
enum { BQ_SEGMENT_TOKENS = 4 * BQ_PAGE_TOKENS };

// Matrices that share an input stand side by side, so that one product serves them all.
enum { BQ_QUERY, BQ_KEY, BQ_VALUE, BQ_ATTENTION_INPUTS };
enum { BQ_DELTA_QKV, BQ_DELTA_GATE, BQ_DELTA_ALPHA, BQ_DELTA_BETA, BQ_DELTA_INPUTS };
enum { BQ_FFN_GATE, BQ_FFN_UP, BQ_FFN_INPUTS };
enum { BQ_MAX_SHARED_INPUTS = BQ_DELTA_INPUTS };

typedef struct {
    const float *weights;
    float epsilon;
} bq_norm;

typedef struct {
    bq_layer_spec spec;               // with `score_scale` filled in
    size_t page_at, state_at, log_at; // where its parts begin, in bytes; they end where the next layer's begin
    bq_norm mixer_norm, ffn_norm;
    bq_matrix mixer_in[BQ_MAX_SHARED_INPUTS], mixer_out;
    bq_matrix ffn_in[BQ_FFN_INPUTS], ffn_out;

    int attention_kind;           // an index into the engine's `kinds`
    size_t tile_bytes, key_bytes; // see model/kv.h
    bq_norm query_norm, key_norm;
    const float *biases[BQ_ATTENTION_INPUTS];

    const float *conv; // [taps][channels]
    const float *decay_rate, *decay_bias;
    bq_norm delta_norm;
    bool regroups; // the value heads alternate, but `mixer_out` wants them grouped by key head
} bq_layer;

// The widths that the mixers read and write.
static inline int bq_attention_width(const bq_attention_spec *a) { return a->heads * a->head_size; }
static inline int bq_query_width(const bq_attention_spec *a) { return bq_attention_width(a) << a->gated; }
static inline int bq_kv_width(const bq_attention_spec *a) { return a->kv_heads * a->head_size; }
static inline int bq_delta_width(const bq_delta_net_spec *d) { return d->value_heads * d->head_size; }
static inline int bq_conv_channels(const bq_delta_net_spec *d) {
    return 2 * d->key_heads * d->head_size + bq_delta_width(d);
}
