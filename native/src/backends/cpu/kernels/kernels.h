// The vectorised operations. Every instruction set fills one table, and all tables give the same bits.
// Lengths are multiples of BQ_LANES unless a comment says otherwise.
#pragma once

#include <stdbool.h>

#include "bonsaiq.h"
#include "core/arena.h"
#include "model/delta_state.h"
#include "model/panels/layout.h"

typedef struct {
    int bytes; // how far ahead, over all streams together
    bool stops_at_l2;
} bq_prefetch;

// How a thread reads weights fastest from memory. That depends on who made the CPU, not on its instruction set.
typedef struct {
    int streams; // panels that are read in step
    bq_prefetch prefetch;
} bq_reading;

bq_reading bq_best_reading(void);

// The same columns of one or more weight panels, times one activation tile.
typedef struct {
    float *out; // [tokens][BQ_PANEL_ROWS], added to
    size_t out_pitch;
    const uint8_t *weights;
    int panels;                          // 0 counts as 1
    size_t panel_pitch, out_panel_pitch; // in bytes and in floats
    bq_format format;
    const uint8_t *activations;
    int tokens;
    int groups; // whole blocks
    // NULL if the weights come from memory: the kernel then prefetches them itself. Otherwise they are bytes in cache
    // already, and it spreads prefetches over `ahead_bytes` from here.
    const uint8_t *ahead;
    size_t ahead_bytes;
    bq_prefetch prefetch; // of weights that come from memory
    bool fresh;           // the sums start from 0, whatever `out` holds
} bq_int_tile;

enum {
    BQ_LOOK_UP_TOKENS = 2 * BQ_LANES,
    BQ_LOOK_UP_PANELS = 64,
    // A line for each byte up to that of four codes 2. This many also spreads the tables evenly over the sets of L1.
    BQ_LOOK_UP_LINES = 173,
};

typedef struct {
    _Alignas(BQ_CACHE_LINE) uint8_t tables[8][BQ_LOOK_UP_LINES * BQ_CACHE_LINE];
    int16_t sums[BQ_LOOK_UP_PANELS * BQ_PANEL_ROWS * BQ_LOOK_UP_TOKENS];
    float out[BQ_LOOK_UP_PANELS][BQ_LOOK_UP_TOKENS * BQ_PANEL_ROWS]; // the result: [panels][tokens][BQ_PANEL_ROWS]
} bq_look_up_buffers;

// Whole panels of 2-bit codes up to 2, with the offset 1, times up to BQ_LOOK_UP_TOKENS tokens of a batch.
typedef struct {
    bq_look_up_buffers *buffers;
    const uint8_t *panels[BQ_LOOK_UP_PANELS];
    int panel_count;
    int group, groups;
    const uint8_t *activations; // all the batch's tiles
    int first_token, all_tokens;
} bq_look_up_band;

// The activations of a long tile lie in tiles of this many tokens, of which the last is padded. For weights of whole
// bytes, each token has more room in each group.
enum { BQ_LONG_TOKENS = 4, BQ_LONG_SPARE_BYTES = 40 };

static inline size_t bq_long_group_bytes(bq_format format) {
    const int spare = bq_unpacked(format.packing) == BQ_BYTES ? BQ_LONG_SPARE_BYTES : 0;
    return bq_tile_group_bytes(format.group + spare, BQ_LONG_TOKENS);
}

// Up to BQ_LARGEST_BLOCK columns of one panel, in groups of up to the set's `longest_group`, times any number of
// tokens.
typedef struct {
    float *out; // [tokens][BQ_PANEL_ROWS], added to
    size_t out_pitch;
    const uint8_t *weights;
    bq_format format;
    const uint8_t *activations;     // at the first of these columns
    int tokens, groups, row_groups; // the last are those of a whole row of activations
    const uint8_t *ahead;           // prefetches are spread over `ahead_bytes` from here
    size_t ahead_bytes;
    bool fresh; // the sums start from 0, whatever `out` holds
} bq_long_tile;

// out[r][c] = fma(left[r][d], right[d][c], out[r][c]) for d ascending. Pitches count elements.
typedef struct {
    float *out;
    const float *left;
    const void *right;
    bq_element right_type;
    size_t out_pitch, left_pitch, right_pitch;
    int rows, columns, depth; // any number of rows, any depth
    const uint8_t *ahead;     // as many bytes as `right` has are prefetched from here, unless NULL
    bool fresh;               // the sums start from 0, whatever `out` holds
} bq_float_tile;

// Attention's scores, which become weights. A row's first `visible` become exp(score - largest), times a column's
// factor if there are any. The rest of its `length` become 0, whatever they were.
typedef struct {
    float *scores;
    size_t pitch;
    int count, length;
    const int *visible;
    const float *factors;  // padded to whole vectors
    float *largest, *sums; // each row's, without the factors
} bq_score_rows;

// The finished sums of some panels. Each goes to its column of its token's row, as (sum + bias) * scale.
typedef struct {
    const float *sums; // [panels][tokens][BQ_PANEL_ROWS]
    size_t panel_pitch;
    const int *columns; // [panels]
    int panels, tokens;
    float *out;
    size_t out_pitch;
    const float *bias; // by column; may be NULL
    float scale;
    bool adds;
} bq_panel_sums;

// One value head of the gated delta rule, over a run of tokens. Pitches count floats.
typedef struct {
    float *state; // one matrix of model/delta_state.h
    int size, tokens;
    const float *queries, *keys, *values;
    size_t pitch;
    const float *decays, *betas, *overlaps; // [tokens]; an overlap is query . key
    float *out;
    size_t out_pitch;

    // The first `replays` changes of the log are applied before any token. The last `drafts` tokens change only
    // `spare`, which holds one strip, and their updates overwrite the log's.
    int replays, drafts;
    float *log, *spare;
} bq_delta_head;

typedef struct {
    const float *values, *bias; // the bias may be NULL
} bq_biased;

typedef struct {
    const char *name;

    void (*int_tile)(const bq_int_tile *tile);
    // Copies blocks whose codes are narrower than bytes into the packing bq_unpacked().
    void (*unpack)(uint8_t *out, const uint8_t *panel, bq_format format, int blocks);
    // Writes row `token` of an activation tile of `tokens` rows, for weights stored with `offset`.
    void (*quantize)(uint8_t *tile, int token, int tokens, const float *x, int n, int group, int offset);

    // Other ways to the same sums for large batches. A default set has only those that were timed to beat int_tile().
    void (*look_up)(const bq_look_up_band *band);
    int register_tokens; // that one register of look_up() holds
    void (*long_tile)(const bq_long_tile *tile);
    int longest_group; // that long_tile() takes, or 0
    // Writes row `place` of a tile of BQ_LONG_TOKENS rows, for long_tile().
    void (*quantize_long)(uint8_t *tile, int place, const float *x, int n, bq_format format);

    void (*float_tile)(const bq_float_tile *tile);
    void (*write_sums)(const bq_panel_sums *sums);

    float (*dot)(const float *a, const float *b, int n);
    void (*multiply)(float *out, const float *a, const float *b, int n);
    void (*scale)(float *out, const float *x, float factor, int n);
    // out = out * out_factor + x * x_factor
    void (*blend)(float *out, float out_factor, const float *x, float x_factor, int n);
    void (*rms_norm)(float *out, const float *x, const float *weights, float epsilon, int n);
    void (*layer_norm)(float *out, const float *x, const float *weights, const float *bias, float epsilon, int n);
    // x times the activation of the gate or, if that has no values, the activation of x.
    void (*activate)(float *out, bq_biased x, bq_biased gate, bq_activation activation, int n);
    void (*sigmoid_gate)(float *out, const float *x, const float *gate, int n);
    // The normalised Walsh-Hadamard transform of each run of `block` values, in place.
    void (*hadamard)(float *x, int block, int n);

    // Any n. The maximum of nothing is -infinity.
    float (*max)(const float *x, size_t n);
    // Any n. Returns the sum of exp(x[i] - shift) and stores the terms unless `out` is NULL. A term below e^-64 is 0.
    float (*exp_sum)(float *out, const float *x, size_t n, float shift);
    void (*weigh)(const bq_score_rows *rows);

    // x = silu(causal convolution), for one token. `history` is [taps - 1][pitch] and moves on; weights [taps][pitch].
    void (*convolve)(float *x, float *history, const float *weights, size_t pitch, int taps, int n);
    void (*delta_rule)(const bq_delta_head *head);
} bq_kernel_table;

static inline bool bq_takes_long_tiles(const bq_kernel_table *kernels, bq_format format, int tokens) {
    return format.packing && format.group <= kernels->longest_group && tokens > BQ_TILE_TOKENS;
}

// NULL, with the error set, if this CPU lacks the named set. No name means $BONSAIQ_ISA, or else the best.
const bq_kernel_table *bq_kernels_named(const char *name);

// The default table. Never NULL: a bad $BONSAIQ_ISA is reported when the engine is made.
const bq_kernel_table *bq_kernels(void);
