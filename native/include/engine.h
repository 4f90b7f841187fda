#pragma once

// ---- The forward pass ----

enum {
    BQ_PAGE_TOKENS = 64,
    // Rises whenever a change moves any bit of a logit, or of an exported page or state, so that workers that disagree
    // never share a queue.
    BQ_NUMERICS_VERSION = 1,
    BQ_MAX_HEAD_SIZE = 512,
    BQ_MAX_PROJECTIONS = 16,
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
    float epsilon, offset; // a norm that may be absent is so if its epsilon is 0
    bool centred;
} bq_norm_spec;

typedef struct {
    int32_t dimensions;
    double base;
    bool adjacent;
    double factor; // 0 if the frequencies are not scaled
    double low_freq_factor, high_freq_factor;
    int32_t original_context;
    double ramp_start, ramp_end; // the end is 0 unless the scaling is YaRN
    double magnitude;            // 0 for 1, as is a divisor
    float divisors[BQ_MAX_HEAD_SIZE / 2];
    bool ignores_rope_freqs;
    int32_t sections[3];
    bool grid;
} bq_rope_spec;

typedef struct {
    int32_t heads, kv_heads, head_size;
    bq_rope_spec rope;
    bool gated, qk_norm, bias;
    float score_scale; // 0 for 1 / sqrt(head_size)
    bool output_bias;
    int32_t window;
    bool sinks, both_ways;
    float query_growth;
    int32_t growth_period;
    bool value_norm, values_from_keys, shares_kv;
} bq_attention_spec;

typedef struct {
    int32_t key_heads, value_heads, head_size, conv_kernel;
    bool grouped_heads;
} bq_delta_net_spec;

typedef struct {
    int32_t conv_kernel;
} bq_short_conv_spec;

typedef enum { BQ_ATTENTION, BQ_DELTA_NET, BQ_SHORT_CONV, BQ_MIXERS } bq_mixer;
typedef enum { BQ_IDENTITY, BQ_SILU, BQ_GELU, BQ_GELU_TANH, BQ_CLAMPED_SWIGLU, BQ_TANH, BQ_ACTIVATIONS } bq_activation;
typedef enum { BQ_NORM_BEFORE, BQ_NORM_AROUND, BQ_NORM_AFTER, BQ_NORM_PLACES } bq_norm_place;

typedef struct {
    int32_t width;
    bq_activation activation;
    bool ungated, bias;
} bq_ffn_spec;

typedef struct {
    int32_t count, used, width;
    bq_activation activation;
    bool sigmoid, normalised;
    float sum_epsilon, weight_scale;
    bool choice_bias, bias, shared_gate, own_norms;
} bq_experts_spec;

typedef struct {
    bq_mixer mixer; // which of the next three is read
    bq_attention_spec attention;
    bq_delta_net_spec delta_net;
    bq_short_conv_spec short_conv;
    bq_ffn_spec ffn;         // beside experts, the shared one, whose width may be 0
    bq_experts_spec experts; // none if their count is 0
    bq_norm_spec norm;
    float residual_scale;
    bq_norm_place norm_place;
    bool scaled_output;
} bq_layer_spec;

typedef struct {
    int32_t inputs, outputs; // 0 past the last projection
    bool bias;
    bq_activation activation;
    bq_norm_spec norm;
} bq_projection_spec;

typedef struct {
    int32_t width, vocab_size, layer_count;
    bool draft_head;             // an MTP head follows the trunk, as layer number `layer_count`
    const bq_layer_spec *layers; // the trunk's, then the head's
    bq_norm_spec output_norm;
    float embedding_scale, logit_scale, logit_cap;
    int32_t position_rows, first_position, type_rows;
    bq_norm_spec embedding_norm;
    int32_t layer_input_width;
    bq_projection_spec projections[BQ_MAX_PROJECTIONS];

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
    bool is_array;       // and no matrix, as bq_tensor_bytes() would otherwise take it to be
} bq_tensor;

typedef struct {
    uint64_t page_bytes, state_bytes, scratch_bytes;
    uint64_t draft_log_bytes; // per drafting state
} bq_sizes;

// A run of one sequence's tokens. No two spans of a step may write the same page or state. Where attention goes both
// ways, a span is a whole text or image at position 0, and has neither.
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
    int32_t pair_at;      // tokens from this index on are of type 1, unless it is 0

    // RoPE turns a token by its position plus the offset, or else by its place.
    int32_t rope_offset;
    const int32_t *places; // [token_count][t, y, x], or NULL

    // Of these tokens, level 0 replaces the embeddings, and level k is added before layer k.
    int32_t image_row_count, image_levels;
    const int32_t *image_rows;  // indices into `tokens`
    const float *image_vectors; // [image_levels][image_row_count][width]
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
// The second writes the wanted rows of the residual stream, as [rows][width], if asked through the output norm.
bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers, bq_logits *logits);
bool bq_engine_step_to_vectors(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                               bool normed, float *vectors);

// An FFN keeps no state, so another engine can run it. The first call is a step to vectors that stops before its last
// layer's FFN, and the second takes [count][width] such rows through it, in place. Neither runs on a GPU, or in a model
// whose layers have inputs of their own.
bool bq_engine_step_to_ffn(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_layers layers,
                           float *vectors);
bool bq_engine_run_ffn(bq_engine *engine, int32_t layer, float *vectors, int32_t count);

// Cuts a long layer into short calls. After a step of one span through one layer whose attention goes both ways, and
// from which no row was wanted, each call gives the next `count` rows. Any other step or projection ends that.
bool bq_engine_next_vectors(bq_engine *engine, int32_t count, bool normed, float *vectors);

// One of the architecture's projections, from [rows][inputs] to [rows][outputs].
bool bq_engine_project(bq_engine *engine, int32_t number, const float *inputs, int32_t rows, float *outputs);

// The ids that a layer chose when it last ran, ascending, as [rows][used]. A step's last layer runs only wanted rows.
bool bq_engine_chosen_experts(const bq_engine *engine, int32_t layer, const int32_t **ids, int32_t *rows,
                              int32_t *used);

// Runs the MTP head on one token per span, and gives its guess at the logits of the token after. The token follows
// what the trunk has computed or, if `chained`, the token of the last call. No result of a step depends on this call.
bool bq_engine_draft(bq_engine *engine, const bq_span *spans, int32_t span_count, bool chained, bq_logits *logits);

bool bq_engine_copy_page(bq_engine *engine, int32_t to, int32_t from);

// Copies a state as it stands after `position` tokens. That settles its drafts, as a span at this position would.
bool bq_engine_copy_state(bq_engine *engine, int32_t to, int32_t from, int32_t position);

// Some layers' part of a page or a state, in a form that every engine of the model and KV type shares. The MTP head
// counts as a layer here, and only drafts suffer if its part is left out. A page's cells past `tokens` leave as zeros.
// Exporting a state settles its drafts, and importing one drops them. Of a window, only what later tokens see leaves.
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

// Leaves all but so many of its threads asleep. Any thread may call it, also during a step. No result changes.
void bq_engine_use_threads(bq_engine *engine, int32_t threads);

// Rises many times in each layer, or on a GPU once a step. Any thread may read it. A GPU does not time its stages.
uint64_t bq_engine_progress(const bq_engine *engine);
double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage);
const char *bq_engine_instruction_set(const bq_engine *engine);
