// What the engine asks of a GPU. native/cuda implements it as a library of its own, so that nothing else needs CUDA.
//
// Weights, KV pages, recurrent states and draft logs lie exactly as they do on the CPU, and every float is computed by
// the same operations in the same order. So a kernel is right if and only if it gives the CPU's bits.
//
// Pointers inside the structs are the device's.
#pragma once

#include "bonsaiq.h"

enum {
    BQ_GPU_SHARED_INPUTS = 4,
    BQ_GPU_LARGEST_HADAMARD = 4096,
    BQ_GPU_SEGMENT_TOKENS = 4 * BQ_PAGE_TOKENS,
    BQ_GPU_BLOCK_QUERIES = 8,
    BQ_GPU_CONV_TAPS = 8,
};

typedef struct {
    float *values;
    size_t pitch;
} bq_gpu_rows;

// ---- A step's description. All that differs between two replays of a graph is behind these pointers. ----

typedef struct {
    int first_row, tokens, position, drafts, replays;
    int first_page;         // in the batch's `pages`
    int first_task, splits; // each block of queries is `splits` attention tasks: one, or one per segment
    float *state, *log;
} bq_gpu_span;

typedef struct {
    int span, token, position;
    const float *hidden_in; // what the MTP head pairs with this token; NULL if the row before gives it
    float *hidden_out;      // where this row's hidden state is kept, or NULL
} bq_gpu_row;

typedef struct {
    const bq_gpu_span *spans;
    const bq_gpu_row *rows;
    const float *angles;   // [row_count][cosines, then sines]
    const int *logit_rows; // [logit_count]
    const int *task_spans; // [task_slots]; -1 past the last task
    const int *pages;
    int span_count, row_count, logit_count, task_slots;
} bq_gpu_batch;

// ---- Products ----

typedef enum { BQ_GPU_F32, BQ_GPU_F16, BQ_GPU_BF16, BQ_GPU_2_BITS_128, BQ_GPU_2_BITS_64, BQ_GPU_BYTES } bq_gpu_layout;

typedef struct {
    const uint8_t *panels;
    size_t panel_bytes;
    int panel_count, columns;
    bq_gpu_layout layout;
    const float *signs;
} bq_gpu_matrix;

// A product's input: [rows][columns] floats if `group` is 0, or else as many int8 and then [rows][groups] headers.
typedef struct {
    uint8_t *values;
    const float *signs;
    int group, offset;
} bq_gpu_form;

typedef struct {
    bq_gpu_rows rows;
    const int *picks;          // which rows to read; NULL for the first `count`
    const float *norm, *gates; // at most one of them; the gates have the rows' pitch
    int count, columns, hadamard_block, form_count;
    float epsilon;
    bq_gpu_form forms[BQ_GPU_SHARED_INPUTS];
} bq_gpu_input;

// Matrices of one layout. Their results stand side by side.
typedef struct {
    bq_gpu_matrix matrices[BQ_GPU_SHARED_INPUTS];
    const uint8_t *forms[BQ_GPU_SHARED_INPUTS];
    int matrix_count, panel_count, rows;
    bq_gpu_rows out;
    bool add;
} bq_gpu_product;

typedef struct {
    bq_gpu_batch batch;
    bq_gpu_matrix table;
    bq_gpu_rows out;
    const float *norm; // for the MTP head: the row is normalised, and its `hidden_in` copied after it
    int hadamard_block;
    float epsilon;
} bq_gpu_embedding;

// Takes each row through both norms, to its `hidden_out` and to the second half of the span's next row in `halves`.
typedef struct {
    bq_gpu_batch batch;
    bq_gpu_rows residual, halves;
    const float *final_norm, *hidden_norm;
    int width;
    float epsilon;
} bq_gpu_hidden;

// ---- Mixers ----

typedef struct {
    uint8_t *base; // the first tile that the kernel may touch, in page 0
    size_t page_bytes, tile_bytes, key_bytes;
    bool q8;
} bq_gpu_kv;

typedef struct {
    bq_architecture architecture;
    bq_gpu_batch batch;
    bq_gpu_kv kv;
    bq_gpu_rows projected, out;
    const float *query_norm, *key_norm, *query_bias, *key_bias, *value_bias;
    float *partials; // [tasks][KV heads][BQ_GPU_BLOCK_QUERIES][values, then the largest score and the weight]
    bool attends;    // or only stores keys and values
} bq_gpu_attention;

typedef struct {
    bq_gpu_kv kv;
    const int *to_pages, *from_pages;
    const float *angles; // NULL if the distance is 0
    int to, from, count, tiles, head_size, rope_dimensions;
} bq_gpu_move;

typedef struct {
    bq_architecture architecture;
    bq_gpu_batch batch;
    bq_gpu_rows projected, out;
    const float *conv, *decay_rate, *decay_bias, *norm;
    size_t state_at, log_at; // this layer's parts, in floats
    int change_floats, logged_drafts;
    bool regroups;
} bq_gpu_delta_net;

// ---- The driver ----

// Runs work in order, and later than it is asked for. It remembers its first error, which `finish` returns.
typedef struct bq_gpu_stream bq_gpu_stream;

// Where a call returns a string, that is the reason for its failure, or NULL.
struct bq_gpu_driver {
    const char *(*describe)(bq_gpu_card *card);
    const char *(*memory)(uint64_t *free_bytes, uint64_t *total_bytes);
    const char *(*allocate)(void **memory, size_t bytes, bool on_host);
    void (*release)(void *memory, bool on_host);

    const char *(*open)(bq_gpu_stream **stream);
    void (*close)(bq_gpu_stream *stream);
    const char *(*finish)(bq_gpu_stream *stream);
    void (*copy)(bq_gpu_stream *stream, void *to, const void *from, size_t bytes);
    void (*clear)(bq_gpu_stream *stream, void *memory, size_t bytes);

    // Work between these two is recorded and not run. The graph is NULL after an error.
    void (*begin_graph)(bq_gpu_stream *stream);
    void *(*end_graph)(bq_gpu_stream *stream);
    void (*run_graph)(bq_gpu_stream *stream, void *graph);
    void (*free_graph)(void *graph);

    void (*embed)(bq_gpu_stream *stream, const bq_gpu_embedding *job);
    void (*keep_hidden)(bq_gpu_stream *stream, const bq_gpu_hidden *job);
    void (*prepare)(bq_gpu_stream *stream, const bq_gpu_input *job);
    void (*multiply)(bq_gpu_stream *stream, const bq_gpu_product *job);
    void (*attend)(bq_gpu_stream *stream, const bq_gpu_attention *job);
    void (*move_cells)(bq_gpu_stream *stream, const bq_gpu_move *job);
    void (*delta_net)(bq_gpu_stream *stream, const bq_gpu_delta_net *job);
};
