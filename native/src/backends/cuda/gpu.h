// What the engine's public calls hand over when it runs on a GPU. They keep their own checks and state marks.
#pragma once

#include "model/model.h"

bool bq_gpu_supports(const bq_architecture *architecture);
size_t bq_gpu_scratch_bytes(const bq_architecture *architecture, const bq_capacity *capacity);

// Allocates all of the engine's device memory, and points its pools at that.
bool bq_gpu_open(bq_engine *engine);
void bq_gpu_close(bq_gpu *gpu);

// Matrices go to the device one by one. Arrays of floats gather in the engine's own arena, and go when it is sealed.
bool bq_gpu_load_matrix(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data);
bool bq_gpu_seal(bq_engine *engine);

bool bq_gpu_step(bq_engine *engine, const bq_span *spans, int span_count, bq_logits *logits);
bool bq_gpu_draft(bq_engine *engine, const bq_span *spans, int span_count, bool chained, bq_logits *logits);

// Takes a state to `position` by replaying its accepted drafts.
bool bq_gpu_settle(bq_engine *engine, int state, int position);
bool bq_gpu_move_cells(bq_engine *engine, const bq_cells *to, const bq_cells *from, int count);

// An error in these two fails the next call that waits for the device.
void bq_gpu_copy(bq_gpu *gpu, void *to, const void *from, size_t bytes);
void bq_gpu_clear(bq_gpu *gpu, void *memory, size_t bytes);

uint64_t bq_gpu_progress(const bq_gpu *gpu);
