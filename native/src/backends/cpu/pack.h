// Turns a matrix from the layout of its file into panels.
#pragma once

#include "backends/cpu/pool.h"
#include "core/arena.h"
#include "model/panels/matrix.h"

// Takes at most bq_matrix_bytes() from the arena.
bool bq_matrix_pack(bq_matrix *matrix, const bq_tensor *tensor, const uint8_t *data, bq_arena *arena, bq_pool *pool);
