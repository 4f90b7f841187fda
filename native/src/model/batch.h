// A call's rows, as the back ends read them.
#pragma once

#include "bonsaiq.h"

// Attention layers are of one kind if they have the same heads and window and turn them alike, and so can share a
// step's set-up.
enum { BQ_MAX_ATTENTION_KINDS = 4 };

typedef struct {
    int first_row, tokens, position, drafts;
    int first_wanted, wanted; // of its tokens, those that leave
    int replays;              // accepted drafts that the state has yet to take in
    int page_count;           // only those that are read
    const int32_t *pages;
    uint8_t *state, *log; // NULL if it has none
} bq_batch_span;

typedef struct {
    int span, token, position, type;
    const float *hidden_in; // what the MTP head pairs with this token; NULL if the row before gives it
    float *hidden_out;      // where this row's hidden state is kept, or NULL
} bq_batch_row;

// The arrays lie in the engine's `batch_room`. Batches with the same counts have them at the same addresses.
typedef struct {
    bq_batch_span *spans;
    bq_batch_row *rows;
    int *outputs;                          // the rows that leave
    float *angles[BQ_MAX_ATTENTION_KINDS]; // [row_count][cosines, then sines]
    int span_count, row_count, output_count;
    bq_layers layers;
    bool gives_logits;          // or vectors
    bool stops_at_ffn;          // of its last layer
    bool resumes;               // `projected` still holds the layer's heads, as attention left them
    const bq_span *deep_images; // the caller's spans, in the host's memory, if any image has more than one level
} bq_batch;
