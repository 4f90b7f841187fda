// How a DeltaNet layer's part of a recurrent state, and of its draft log, lies in memory. All is floats.
//
//     state:  [value heads][size / BQ_DELTA_STRIP][size keys][BQ_DELTA_STRIP values] | [taps - 1][channels] inputs
//     log:    [value heads][drafts] changes                                          | [drafts][channels] inputs
#pragma once

#include "model/panels/layout.h"

enum { BQ_DELTA_STRIP = 32 };

// What one token did to one value head: state = decay * state + key * update'. Enough to do it again.
typedef struct {
    float *key, *update, *decay;
} bq_delta_change;

static inline size_t bq_delta_change_floats(int size) { return 2 * (size_t)size + BQ_LANES; }

static inline bq_delta_change bq_delta_change_at(float *log, int size, int index) {
    float *change = log + index * bq_delta_change_floats(size);
    return (bq_delta_change){.key = change, .update = change + size, .decay = change + 2 * size};
}
