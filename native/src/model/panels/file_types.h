// The block types of GGUF files, and the format that holds each without loss.
#pragma once

#include "bonsaiq.h"
#include "model/panels/block.h"

typedef struct {
    int weights, bytes; // of one block in a file
    bq_format format;
    void (*read)(bq_block_row *out, const uint8_t *block); // NULL for floats and for what pack.c moves directly
} bq_file_type;

// NULL if the type is unknown.
const bq_file_type *bq_file_type_of(bq_type type);

// Rounds 32 floats as Q8_0 files are rounded, so that a checkpoint and its Q8_0 file hold the same weights.
void bq_round_to_q8(bq_block_row *out, const float *values);
