// What the engine asks of a GPU. kernels/ implements it as a library of its own, so that nothing else needs CUDA.
//
// Weights, KV pages, recurrent states and draft logs lie exactly as they do on the CPU, and every float is computed by
// the same operations in the same order. So a kernel is right if and only if it gives the CPU's bits.
//
// Pointers inside the structs are the device's.
#pragma once

#include "model/backend.h"

enum { BQ_GPU_LARGEST_HADAMARD = 4096, BQ_GPU_LARGEST_HEAD = 256, BQ_GPU_BLOCK_QUERIES = 8 };

typedef enum {
    BQ_GPU_F32,
    BQ_GPU_F16,
    BQ_GPU_BF16,
    BQ_GPU_2_BITS_128,
    BQ_GPU_2_BITS_64,
    BQ_GPU_BYTES,
    BQ_GPU_BLOCKS_32,
    BQ_GPU_BLOCKS_16
} bq_gpu_layout;

// The last two layouts are any blocks of model/panels/layout.h with codes of 4 or 8 bits, in groups of 32 or 16. This
// says where a block's parts lie.
typedef struct {
    int group_bits; // it has 2^this groups, and factors if that is more than one
    int bytes, scale_factors_at, minimum_factors_at, codes_at;
    int offset;
    bool nibbles, minima, shares_factors;
} bq_gpu_blocks;

typedef struct {
    const uint8_t *panels;
    size_t panel_bytes;
    int panel_count;
    bq_gpu_layout layout;
    bq_gpu_blocks blocks;
    const uint8_t *form; // in a product: the input that it reads, with its group, and where its results begin
    int group, out_column;
} bq_gpu_matrix;

// A product's input: [rows][columns] floats if `group` is 0, or else as many int8 and then their headers, as
// [groups][rows, rounded up to an even number].
typedef struct {
    uint8_t *values;
    const float *signs;
    int group;
} bq_gpu_form;

typedef struct {
    bq_input input;
    bq_output output;
    int columns, hadamard_block, form_count, matrix_count;
    bq_gpu_form forms[BQ_MAX_SHARED_INPUTS];
    bq_gpu_matrix matrices[BQ_MAX_SHARED_INPUTS];
} bq_gpu_product;

typedef struct {
    bq_batch batch;
    bq_gpu_matrix table;
    const float *signs;
    bq_norm norm;
    bq_rows out;
    int width, hadamard_block;
    float scale;
} bq_gpu_embedding;

typedef struct {
    bq_batch batch;
    bq_rows residual, halves;
    bq_norm final_norm, hidden_norm;
    int width;
} bq_gpu_hidden;

typedef struct {
    bq_batch batch;
    bq_rows rows;
} bq_gpu_gathering;

// A span's attention tasks. Each block of its queries is `splits` of them: one, or one per segment.
typedef struct {
    int first, splits;
} bq_gpu_tasks;

typedef struct {
    bq_layer layer;
    bq_batch batch;
    bq_rows projected, out;

    uint8_t *pool; // of KV pages
    size_t page_bytes;
    bool q8;
    const bq_gpu_tasks *tasks; // [spans], and then where the last one's end
    float *partials;           // [tasks][KV heads][BQ_GPU_BLOCK_QUERIES][values, then the largest score and the weight]

    int change_floats, logged_drafts; // of a DeltaNet's log
} bq_gpu_mixer;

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
    void (*gather)(bq_gpu_stream *stream, const bq_gpu_gathering *job);
    void (*multiply)(bq_gpu_stream *stream, const bq_gpu_product *job);
    void (*attend)(bq_gpu_stream *stream, const bq_gpu_mixer *job);
    void (*store_keys)(bq_gpu_stream *stream, const bq_gpu_mixer *job);
    void (*move_cells)(bq_gpu_stream *stream, const bq_gpu_mixer *job, int count);
    void (*delta_net)(bq_gpu_stream *stream, const bq_gpu_mixer *job);
};
