// The engine's insides, shared by the files of this folder.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/pool.h"
#include "bonsaiq.h"
#include "core/arena.h"
#include "model/panels/matrix.h"

enum { BQ_MAX_HEAD_SIZE = 256, BQ_MAX_CONV_TAPS = 8, BQ_MAX_SIGN_VECTORS = 5 };

// Matrices that share an input stand side by side, so that one product serves them all.
enum { BQ_QUERY, BQ_KEY, BQ_VALUE, BQ_ATTENTION_INPUTS };
enum { BQ_DELTA_QKV, BQ_DELTA_GATE, BQ_DELTA_ALPHA, BQ_DELTA_BETA, BQ_DELTA_INPUTS };
enum { BQ_FFN_GATE, BQ_FFN_UP, BQ_FFN_INPUTS };
enum { BQ_MAX_SHARED_INPUTS = BQ_DELTA_INPUTS };

typedef struct {
    bool recurrent;
    int index_of_kind; // among the layers of its kind: its place in a KV page, or in a recurrent state

    const float *mixer_norm, *ffn_norm;
    bq_matrix mixer_in[BQ_MAX_SHARED_INPUTS], mixer_out;
    bq_matrix ffn_in[BQ_FFN_INPUTS], ffn_out;

    const float *query_norm, *key_norm, *biases[BQ_ATTENTION_INPUTS];

    const float *conv; // [taps][channels]
    const float *decay_rate, *decay_bias, *delta_norm;
} bq_layer;

// What the MTP head has besides its attention layer. Sealing fills in the trunk's tables and norm where it has none.
typedef struct {
    const float *token_norm, *hidden_norm, *output_norm;
    bq_matrix join, embedding, output;
} bq_draft_head;

// How far a recurrent state has come.
typedef struct {
    int position;
    int logged_drafts;
} bq_state_mark;

// Rows of floats, one per token.
typedef struct {
    float *values;
    size_t pitch;
} bq_rows;

static inline float *bq_row(bq_rows rows, int index) { return rows.values + index * rows.pitch; }

// Where a row of a step comes from.
typedef struct {
    const bq_span *span;
    int position;
} bq_place;

typedef struct {
    const bq_span *spans;
    int span_count;
    const int *first_rows;  // [span_count]
    const int *replays;     // [span_count]: accepted drafts that the state has yet to take in
    const bq_place *places; // [rows]
    int rows;
} bq_batch;

typedef struct bq_gpu bq_gpu;

struct bq_engine {
    bq_architecture architecture; // without `recurrent`, which each layer holds
    bq_capacity capacity;
    bq_sizes sizes;
    const bq_kernel_table *kernels;
    bq_pool *pool;
    bq_gpu *gpu; // if not NULL, the matrices, pages, states and draft logs are in its memory

    bq_arena weights, scratch;
    bq_arena pages, states, draft_logs;
    bq_state_mark *marks; // [states], in the scratch
    uint8_t *workspaces;  // one per thread, at the bottom of the scratch
    size_t workspace_bytes;

    bq_matrix embedding, output;
    const float *output_norm, *rope_divisors;
    bq_draft_head head;
    struct {
        int width;
        const float *values;
    } signs[BQ_MAX_SIGN_VECTORS];
    double rope_frequencies[BQ_MAX_HEAD_SIZE / 2];

    bool sealed;
    double stage_seconds[BQ_STAGES], booked_until;
    bq_layer layers[]; // the trunk's, then the MTP head's
};

static inline void *bq_workspace(const bq_engine *engine, int thread) {
    return engine->workspaces + thread * engine->workspace_bytes;
}

static inline int bq_all_layers(const bq_architecture *a) { return a->layers + a->draft_head; }

// The widths that the layers' mixers read and write.
static inline int bq_attention_width(const bq_architecture *a) { return a->heads * a->head_size; }
static inline int bq_query_width(const bq_architecture *a) { return bq_attention_width(a) << a->gated_attention; }
static inline int bq_kv_width(const bq_architecture *a) { return a->kv_heads * a->head_size; }
static inline int bq_delta_width(const bq_architecture *a) { return a->delta_value_heads * a->delta_head_size; }

static inline int bq_conv_channels(const bq_architecture *a) {
    return 2 * a->delta_key_heads * a->delta_head_size + bq_delta_width(a);
}

// Copies between pages, states or draft logs, wherever the engine keeps them.
void bq_copy(bq_engine *engine, void *to, const void *from, size_t bytes);

// Runs a task on the pool. The stage gets all the time since `booked_until`, so setting the task up counts too.
void bq_run(bq_engine *engine, bq_stage stage, bq_task *task, void *context, int items);
