// The engine's insides, shared by the model and its back ends.
#pragma once

#include "model/backend.h"

enum { BQ_MAX_SIGN_VECTORS = 8, BQ_PROJECTION_ROWS = 256 };

// The back end's memory. All from BQ_RESIDUAL on is the scratch.
typedef enum {
    BQ_PAGES,
    BQ_STATES,
    BQ_DRAFT_LOGS,
    BQ_RESIDUAL,
    BQ_PROJECTED,
    BQ_MIXED,
    BQ_LOGITS,
    // Few models need these four.
    BQ_BRANCH,       // a mixer's or an FFN's result, on its way to a norm
    BQ_HIDDEN,       // an FFN's hidden rows, where they must not overwrite `projected`
    BQ_LAYER_INPUTS, // each layer's own embedding of the token, and then the gates for one of them
    BQ_SPARE_RING,
    BQ_FORMS, // a product's input, as each of its matrices wants it
    BQ_BACKEND_SCRATCH = BQ_FORMS + BQ_MAX_SHARED_INPUTS,
    BQ_BUFFERS
} bq_buffer;

typedef struct {
    const bq_attention_spec *spec; // of its first layer
    double frequencies[BQ_MAX_HEAD_SIZE / 2];
} bq_attention_kind;

// What the MTP head has besides its attention layer. Sealing fills in the trunk's tables and norm where it has none.
typedef struct {
    bq_norm token_norm, hidden_norm, output_norm;
    bq_matrix join, embedding, output;
} bq_draft_head;

typedef struct {
    bq_norm norm;
    bq_matrix matrix;
    const float *bias;
} bq_projection;

struct bq_engine {
    bq_architecture architecture; // without `layers`: each layer holds its spec
    bq_capacity capacity;
    bq_sizes sizes;
    bq_attention_kind kinds[BQ_MAX_ATTENTION_KINDS];
    int kind_count, widest_input, most_used_experts;
    bool both_ways;

    const bq_backend *backend;
    void *device; // the back end's own
    bq_arena buffers[BQ_BUFFERS];
    bq_rows residual, projected, mixed, logits, branch, hidden, layer_inputs;

    // In the host's memory.
    bq_arena weights, batch_room;
    float *host_logits;
    int *state_positions; // [states][trunk layers]
    int *logged_drafts;   // [states]; where there are any, all layers stand at one position
    int *routed_rows;     // [layers], when each last ran
    int32_t *choices;     // [layers][max_rows * most_used_experts]; see bq_choices()
    bq_batch unfinished;  // for bq_engine_next_vectors(); without rows if there is none

    bq_matrix embedding, output;
    bq_norm output_norm, embedding_norm;
    const float *rope_divisors, *positions, *types;
    bq_matrix layer_embedding, layer_mixing;
    bq_norm layer_mixing_norm;
    bq_projection projections[BQ_MAX_PROJECTIONS];
    bq_draft_head head;
    struct {
        int width;
        const float *values;
    } signs[BQ_MAX_SIGN_VECTORS];

    bool sealed;
    double stage_seconds[BQ_STAGES];
    bq_layer layers[]; // the trunk's, the MTP head's, and an empty one that marks where the last one's parts end
};

static inline int bq_all_layers(const bq_architecture *a) { return a->layer_count + a->draft_head; }

static inline bq_layers bq_trunk(const bq_engine *engine) { return (bq_layers){0, engine->architecture.layer_count}; }

static inline bool bq_is_trunk(const bq_engine *engine, bq_layers layers) {
    return !layers.first && layers.end == engine->architecture.layer_count;
}

// Whether the MTP head takes the hidden state of every row that has passed these layers.
static inline bool bq_head_follows(const bq_engine *engine, bq_layers layers) {
    return engine->architecture.draft_head && layers.end == engine->architecture.layer_count;
}

static inline bool bq_has_output_norm(const bq_engine *engine) {
    return engine->layers[engine->architecture.layer_count - 1].spec.norm_place != BQ_NORM_AFTER;
}

// Where a layer's chosen experts go, as [rows][used].
static inline int32_t *bq_choices(const bq_engine *engine, const bq_layer *layer) {
    return engine->choices + (layer - engine->layers) * engine->capacity.max_rows * engine->most_used_experts;
}
