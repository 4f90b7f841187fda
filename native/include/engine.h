#pragma once

// ---- The forward pass ----

enum {
    BQ_PAGE_TOKENS = 64,
    // Rises whenever a change moves any bit of any logit, so that workers that disagree never share a queue.
    BQ_NUMERICS_VERSION = 1,
};

// How a file stores a tensor.
typedef enum { BQ_F32, BQ_F16, BQ_BF16, BQ_Q8_0, BQ_Q2_0, BQ_PQ2_0, BQ_PTQ1_0 } bq_type;

typedef enum { BQ_KV_Q8, BQ_KV_F16 } bq_kv_type;

typedef struct {
    int32_t layers, width, ffn_width, vocab_size;
    const bool *recurrent; // [layers]: DeltaNet or attention
    float norm_epsilon;

    int32_t heads, kv_heads, head_size;
    int32_t rope_dimensions;
    double rope_base;
    bool rope_adjacent, gated_attention, qk_norm;

    int32_t delta_key_heads, delta_value_heads, delta_head_size, conv_taps; // read only if a layer is recurrent
    bool grouped_values; // a rotated ssm_out wants its value heads grouped by key head

    int32_t hadamard_block; // read only if a tensor is rotated
} bq_architecture;

typedef struct {
    bq_kv_type kv_type;
    int32_t threads;
    int32_t pages, states;
    int32_t max_rows, max_logit_rows; // per step
    uint64_t weight_bytes;            // the sum of bq_tensor_bytes()
    const char *instruction_set;      // NULL: $BONSAIQ_ISA, or else the best that this CPU has
} bq_capacity;

typedef struct {
    bq_type type;
    int32_t rows, columns;
    bool to_q8;          // convert a float matrix to Q8_0
    const int8_t *signs; // [columns] if the tensor is Hadamard-rotated, else NULL
} bq_tensor;

typedef struct {
    uint64_t page_bytes, state_bytes, scratch_bytes;
} bq_sizes;

// A run of one sequence's tokens. No two spans of a step may write the same page or state.
typedef struct {
    const int32_t *tokens;
    int32_t token_count;
    int32_t position;     // of the first token; at 0 the recurrent state starts afresh
    const int32_t *pages; // position p lies in pages[p / BQ_PAGE_TOKENS]
    int32_t page_count;
    int32_t state;
    int32_t logit_rows; // logits are wanted for this many of the last tokens
} bq_span;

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

bool bq_engine_step(bq_engine *engine, const bq_span *spans, int32_t span_count, bq_logits *logits);
bool bq_engine_copy_page(bq_engine *engine, int32_t to, int32_t from);
bool bq_engine_copy_state(bq_engine *engine, int32_t to, int32_t from);

// Rises many times in each layer. Any thread may read it.
uint64_t bq_engine_progress(const bq_engine *engine);
double bq_engine_stage_seconds(const bq_engine *engine, bq_stage stage);
const char *bq_engine_instruction_set(const bq_engine *engine);
