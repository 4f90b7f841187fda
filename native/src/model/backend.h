// The operations that the layer walk is made of. Each back end is one table of them, and all give the same bits.
#pragma once

#include "core/arena.h"
#include "model/batch.h"
#include "model/layer.h"

// Rows of floats, one per token.
typedef struct {
    float *values;
    size_t pitch;
} bq_rows;

static inline float *bq_row(bq_rows rows, int index) { return rows.values + index * rows.pitch; }

// An odd number of cache lines, so that a column of many rows does not fall into a few cache sets.
static inline size_t bq_pitch(int width) { return bq_padded_rows(width) + BQ_LANES; }

// A product's input: the rows, or their norm, or their activation, or their product with the activation of `gates`.
typedef struct {
    bq_rows rows;
    int count;
    bq_norm norm;
    const float *gates; // with the pitch of `rows`
    bq_activation activation;
    const float *bias, *gate_bias; // added before the activation, unless NULL
    bq_rows row_gates;             // if there are any, each row is then multiplied by the sigmoid of its first
} bq_input;

// A product's results stand side by side, each padded to whole panels. They get their bias, are scaled, and are then
// stored or added.
typedef struct {
    bq_rows rows;
    float scale;
    bool adds;
    const float *bias; // or NULL
} bq_output;

// Each token's row of a table, scaled, plus the rows for its position and its type, through the norm. Any of these
// three may be absent. After a norm comes a copy of the row's `hidden_in`, which is for the MTP head.
typedef struct {
    const bq_matrix *table;
    float scale;
    const float *positions, *types;
    bq_norm norm;
    bq_rows out;
} bq_embedding;

typedef void bq_walk(bq_engine *engine, const bq_batch *batch);

// Operations may run later than they are asked for, but in order. A failure among them is `finish`'s to report.
typedef struct {
    // Refuses a model that it cannot run, or gives the bytes that it wants in BQ_BACKEND_SCRATCH.
    bool (*measure)(const bq_engine *engine, size_t *scratch_bytes);
    // Makes the engine's `device`, gives its buffers the memory that their capacities ask for, and provides its
    // `batch_room` and `host_logits`. Closing undoes as much as was done.
    bool (*open)(bq_engine *engine);
    void (*close)(bq_engine *engine);

    bool (*load_matrix)(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data);
    // Where the operations will find an array of the engine's `weights`. NULL after a failure.
    const float *(*load_floats)(bq_engine *engine, const float *values, size_t count);

    // Comes before any operation on a batch. From then on, only operations may follow the batch's pointers.
    bool (*begin)(bq_engine *engine, bq_batch *batch);
    // Calls the walk, or repeats what it did for an earlier batch with the same counts and layers.
    void (*run)(bq_engine *engine, const bq_batch *batch, bq_walk *walk);
    bool (*finish)(bq_engine *engine);

    // Either end may be the host's memory, which must then rest until `finish`.
    void (*copy)(bq_engine *engine, void *to, const void *from, size_t bytes);
    void (*clear)(bq_engine *engine, void *memory, size_t bytes);

    void (*embed)(bq_engine *engine, const bq_batch *batch, bq_embedding embedding);
    void (*multiply)(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output);
    // A product without a matrix or an output bias, which may work in place. A back end that lacks it, or any other
    // operation, refuses the models that need it.
    void (*adjust)(bq_engine *engine, bq_input input, int columns, bq_output output);
    // Routes each row by its scores, and gives the weighted sum of its experts, added in order of id. The output may be
    // the input's rows. It leaves `projected` and `mixed` alone.
    void (*experts)(bq_engine *engine, const bq_layer *layer, bq_input input, bq_rows scores, bq_output output);
    // From `projected`, which they overwrite, to `mixed`. Attention also fills the KV pool, and the others move each
    // span's state on. For a span without tokens they only replay the accepted drafts.
    void (*mix[BQ_MIXERS])(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
    // The part of attention that fills the KV pool. It reads no query.
    void (*store_keys)(bq_engine *engine, const bq_batch *batch, const bq_layer *layer);
    // Takes each residual row through `norm` and the MTP head's hidden norm, to its `hidden_out` and to the second half
    // of the next row in `projected`, unless that has a `hidden_in`.
    void (*keep_hidden)(bq_engine *engine, const bq_batch *batch, bq_norm norm);
    // Moves the batch's output rows to the top.
    void (*gather)(bq_engine *engine, const bq_batch *batch, bq_rows rows);
    // For a batch of bq_describe_move(). A key is read back, turned and rounded again, so attention never sees a move.
    void (*move_cells)(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, int count);

    uint64_t (*progress)(const bq_engine *engine);
    // Null where a step uses no threads of the host.
    void (*use_threads)(bq_engine *engine, int threads);
} bq_backend;
