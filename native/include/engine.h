#pragma once

// ---- The forward pass ----

enum {
    BQ_PAGE_TOKENS = 64,
    // Rises whenever a change moves any bit of a logit, or of an exported page or state, so that workers that disagree
    // never share a queue.
    BQ_NUMERICS_VERSION = 1,
};

// How a file stores a tensor.
typedef enum {
    BQ_F32,
    BQ_F16,
    BQ_BF16,
    BQ_Q8_0,
    BQ_Q2_0,
    BQ_PQ2_0,
    BQ_PTQ1_0,
    BQ_Q1_0,
    BQ_TQ1_0,
    BQ_TQ2_0,
    BQ_Q4_0,
    BQ_Q4_1,
    BQ_Q5_0,
    BQ_Q5_1,
    BQ_Q4_K,
    BQ_Q5_K,
    BQ_Q6_K,
    BQ_IQ4_NL,
    BQ_IQ4_XS,
    BQ_Q2_K,
    BQ_Q3_K,
    BQ_MXFP4
} bq_type;

typedef enum { BQ_KV_Q8, BQ_KV_F16 } bq_kv_type;

// ---- A model is a list of layers. The fields are those of bonsaiq/models/architecture.py, which explains them. ----

typedef struct {
    float epsilon, offset;
} bq_norm_spec;

typedef struct {
    int32_t dimensions;
    double base;
    bool adjacent;
    double factor; // 0 if the frequencies are not scaled
    double low_freq_factor, high_freq_factor;
    int32_t original_context;
    int32_t ramp_start, ramp_end;
    double magnitude; // 0 unless the scaling is YaRN
} bq_rope_spec;

typedef struct {
    int32_t heads, kv_heads, head_size;
    bq_rope_spec rope;
    bool gated, qk_norm, bias;
    float score_scale; // 0 for 1 / sqrt(head_size)
} bq_attention_spec;

typedef struct {
    int32_t key_heads, value_heads, head_size, conv_kernel;
    bool grouped_heads;
} bq_delta_net_spec;

typedef enum { BQ_ATTENTION, BQ_DELTA_NET, BQ_MIXERS } bq_mixer;
typedef enum { BQ_SILU, BQ_ACTIVATIONS } bq_activation;

typedef struct {
    int32_t width;
    bq_activation activation;
} bq_ffn_spec;

typedef struct {
    bq_mixer mixer; // which of the next two is read
    bq_attention_spec attention;
    bq_delta_net_spec delta_net;
    bq_ffn_spec ffn;
    bq_norm_spec norm;
    float residual_scale;
} bq_layer_spec;

typedef struct {
    int32_t width, vocab_size, layer_count;
    bool draft_head;             // an MTP head follows the trunk, as layer number `layer_count`
    const bq_layer_spec *layers; // the trunk's, then the head's
    bq_norm_spec output_norm;
    float embedding_scale, logit_scale;

    int32_t hadamard_block; // read only if a tensor is rotated
    bool grouped_values;    // a rotated ssm_out wants its value heads grouped by key head
} bq_architecture;

// Layers `first` to `end` - 1.
typedef struct {
    int32_t first, end;
} bq_layers;

// The table that the CUDA library exports as `bq_cuda_driver`.
typedef struct bq_gpu_driver bq_gpu_driver;

typedef struct {
    bq_kv_type kv_type;
    int32_t threads;
    int32_t pages, states;
    int32_t max_rows, max_logit_rows; // per step
    int32_t drafting_states;          // states below this number may run drafts,
    int32_t max_draft_rows;           // this many in a span
    uint64_t weight_bytes;            // the sum of bq_tensor_bytes()
    const char *instruction_set;      // NULL: $BONSAIQ_ISA, or else the best that this CPU has
    const bq_gpu_driver *gpu;         // NULL: run on the CPU
} bq_capacity;

typedef struct {
    bq_type type;
    int32_t rows, columns;
    bool to_q8;          // convert a float matrix to Q8_0
    const int8_t *signs; // [columns] if the tensor is Hadamard-rotated, else NULL
} bq_tensor;

typedef struct {
    uint64_t page_bytes, state_bytes, scratch_bytes;
    uint64_t draft_log_bytes; // per drafting state
} bq_sizes;

// A run of one sequence's tokens. No two spans of a step may write the same page or state.
//
// Drafts are computed like any token, but leave the recurrent state before them. The sequence's next span says by its
// position how many were accepted, and those are replayed from a small log. KV needs no undoing: it is overwritten.
typedef struct {
    const int32_t *tokens;
    int32_t token_count;
    int32_t position;     // of the first token; at 0 the recurrent state starts afresh, otherwise it must reach here
    const int32_t *pages; // position p lies in pages[p / BQ_PAGE_TOKENS]
    int32_t page_count;
    int32_t state;
    int32_t logit_rows;   // logits, or vectors, are wanted for this many of the last tokens
    int32_t draft_rows;   // this many of the last tokens, never all, may yet be taken back
    const float *vectors; // [token_count][width] that enter in place of the tokens' embeddings, or NULL
} bq_span;

// A place in a sequence's KV.
typedef struct {
    const int32_t *pages;
    int32_t page_count, position;
} bq_cells;

typedef struct {
    float *values; // the spans' rows in order; the engine's, valid until its next step
    int32_t rows;
    int32_t pitch; // floats from row to row
} bq_logits;

typedef enum { BQ_STAGE_INPUTS, BQ_STAGE_PRODUCTS, BQ_STAGE_ATTENTION, BQ_STAGE_DELTA_NET, BQ_STAGES } bq_stage;

typedef struct bq_engine bq_engine;

// The names of the instruction sets that this CPU runs, best first; NULL past the last.
const char *bq_instruction_set(int32_t index);

// Planning, which touches no weights. bq_tensor_bytes() is an upper bound on what loading takes.
bool bq_measure(const bq_architecture *architecture, const bq_capacity *capacity, bq_sizes *sizes);
uint64_t bq_tensor_bytes(const bq_tensor *tensor);

// Make an engine, load each tensor by its GGUF name (`layer` is -1 outside the layers), then seal it. Loading copies
// `data`. Sealing checks that nothing is missing and makes the weights read-only.
bq_engine *bq_engine_new(const bq_architecture *architecture, const bq_capacity *capacity);
bool bq_engine_load(bq_engine *engine, int32_t layer, const char *name, const bq_tensor *tensor, const void *data,
                    uint64_t data_bytes);
bool bq_engine_seal(bq_engine *engine);
void bq_engine_free(bq_engine *engine);

// Takes the spans through some of the trunk's layers. Past layer 0, rows enter as vectors. Each layer of a state keeps
// its own position, but only a step over all layers takes or settles drafts. The first call must reach the last layer.
// The second writes the wanted rows of the residual stream, as [rows][width].
bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers, bq_logits *logits);
bool bq_engine_step_to_vectors(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                               float *vectors);

// Runs the MTP head on one token per span, and gives its guess at the logits of the token after. The token follows
// what the trunk has computed or, if `chained`, the token of the last call. No result of a step depends on this call.
bool bq_engine_draft(bq_engine *engine, const bq_span *spans, int32_t span_count, bool chained, bq_logits *logits);

bool bq_engine_copy_page(bq_engine *engine, int32_t to, int32_t from);

// Copies a state as it stands after `position` tokens. That settles its drafts, as a span at this position would.
bool bq_engine_copy_state(bq_engine *engine, int32_t to, int32_t from, int32_t position);

// Some layers' part of a page or a state, in a form that every engine of the model and KV type shares. The MTP head
// counts as a layer here, and only drafts suffer if its part is left out. A page's cells past `tokens` leave as zeros.
// Exporting a state settles its drafts, and importing one drops them.
bool bq_engine_part_sizes(const bq_engine *engine, bq_layers layers, bq_sizes *sizes);
bool bq_engine_export_page(bq_engine *engine, int32_t page, int32_t tokens, bq_layers layers, void *out, size_t bytes);
bool bq_engine_import_page(bq_engine *engine, int32_t page, bq_layers layers, const void *data, size_t bytes);
bool bq_engine_export_state(bq_engine *engine, int32_t state, int32_t position, bq_layers layers, void *out,
                            size_t bytes);
bool bq_engine_import_state(bq_engine *engine, int32_t state, int32_t position, bq_layers layers, const void *data,
                            size_t bytes);

// Suffix reuse, which is approximate. The first call copies `count` positions of KV into other pages and turns the keys
// to their new positions. The second lets a state go on at `position`, whatever it has seen.
bool bq_engine_move_cells(bq_engine *engine, const bq_cells *to, const bq_cells *from, int32_t count);
bool bq_engine_move_state(bq_engine *engine, int32_t state, int32_t position);

// Rises many times in each layer, or on a GPU once a step. Any thread may read it. A GPU does not time its stages.
uint64_t bq_engine_progress(const bq_engine *engine);
double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage);
const char *bq_engine_instruction_set(const bq_engine *engine);
