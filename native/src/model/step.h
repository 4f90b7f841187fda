// One step's checks and buffers. They come from the scratch, so a step allocates nothing.
#pragma once

#include "backends/cpu/attention.h"

typedef struct {
    bq_engine *engine;
    bq_batch batch;
    const bq_attention_plan *attention;
    bq_rows residual, projected, mixed, logits;
    int rows; // the batch's, until only those that want logits are left
    int *replays;
} bq_step;

// Checks all but the states' positions, and changes no state. Beginning a step includes the checks.
bool bq_step_check(const bq_engine *engine, const bq_span *spans, int span_count);
bool bq_step_begin(bq_step *step, bq_engine *engine, const bq_span *spans, int span_count, bq_logits *logits);
bool bq_step_end(bq_step *step);

// The widths of a step's buffers, and of any product's input.
int bq_mixed_width(const bq_architecture *architecture);
int bq_projected_width(const bq_architecture *architecture);
int bq_widest_input(const bq_architecture *architecture);

// The most that a step takes from the scratch, and from one thread's workspace.
size_t bq_step_scratch_bytes(const bq_architecture *architecture, const bq_capacity *capacity);
size_t bq_step_workspace_bytes(const bq_architecture *architecture, const bq_capacity *capacity);
