// Two stages, each with one item per span and head: convolve and normalise; then run the recurrence and gate it.
// Prefill uses the same recurrence as decoding, since the chunked form would round differently.
#include "backends/cpu/delta_net.h"

#include <math.h>
#include <string.h>

#include "core/portable_math.h"
#include "model/state.h"

static const float L2_EPSILON = 1e-6f;
enum { SPARE_STRIP_FLOATS = BQ_MAX_HEAD_SIZE * BQ_DELTA_STRIP };

typedef struct {
    bq_engine *engine;
    const bq_layer *layer;
    const bq_batch *batch;
    bq_rows projected, out;
} delta_net;

static size_t matrix_floats(const bq_architecture *a) { return (size_t)a->delta_head_size * a->delta_head_size; }

size_t bq_delta_state_bytes(const bq_architecture *a) {
    return (a->delta_value_heads * matrix_floats(a) + (size_t)(a->conv_taps - 1) * bq_conv_channels(a)) * sizeof(float);
}

// A layer's draft log is each value head's changes, then the drafts' inputs to the convolution.
static size_t head_log_floats(const bq_architecture *a, int drafts) {
    return drafts * bq_delta_change_floats(a->delta_head_size);
}

size_t bq_delta_log_bytes(const bq_architecture *a, int drafts) {
    return (a->delta_value_heads * head_log_floats(a, drafts) + (size_t)drafts * bq_conv_channels(a)) * sizeof(float);
}

size_t bq_delta_workspace_bytes(int rows) { return sizeof(float) * (SPARE_STRIP_FLOATS + 3 * rows); }

static float *state_of(const delta_net *job, const bq_span *span) {
    const bq_engine *engine = job->engine;
    return (float *)(bq_state(engine, span->state) +
                     job->layer->index_of_kind * bq_delta_state_bytes(&engine->architecture));
}

// The part of the log for a value head; past the last head, the convolution's. NULL if the span has no use for it.
static float *log_of(const delta_net *job, int s, int head) {
    const bq_architecture *a = &job->engine->architecture;
    const bq_span *span = &job->batch->spans[s];
    const int drafts = job->engine->capacity.max_draft_rows;
    if (!span->draft_rows && !job->batch->replays[s]) return NULL;
    uint8_t *log = bq_draft_log(job->engine, span->state) + job->layer->index_of_kind * bq_delta_log_bytes(a, drafts);
    return (float *)log + head * head_log_floats(a, drafts);
}

static void convolve_head(const delta_net *job, int s, int head) {
    const bq_architecture *a = &job->engine->architecture;
    const bq_kernel_table *kernels = job->engine->kernels;
    const bq_span *span = &job->batch->spans[s];
    const int size = a->delta_head_size, channels = bq_conv_channels(a), certain = span->token_count - span->draft_rows;
    const size_t bytes = size * sizeof(float);
    const float *weights = job->layer->conv + head * size;
    float *history = state_of(job, span) + a->delta_value_heads * matrix_floats(a) + head * size;
    float *log = log_of(job, s, a->delta_value_heads), kept[BQ_MAX_CONV_TAPS][BQ_MAX_HEAD_SIZE];

    for (int r = 0; r < job->batch->replays[s]; r++) // only to move the history on
        kernels->convolve(log + r * channels + head * size, history, weights, channels, a->conv_taps, size);
    for (int t = 0; t < span->token_count; t++) {
        float *x = bq_row(job->projected, job->batch->first_rows[s] + t) + head * size;
        for (int tap = 0; t == certain && tap < a->conv_taps - 1; tap++)
            memcpy(kept[tap], history + tap * channels, bytes);
        if (t >= certain) memcpy(log + (t - certain) * channels + head * size, x, bytes);
        kernels->convolve(x, history, weights, channels, a->conv_taps, size);
        if (head >= 2 * a->delta_key_heads) continue;
        float length = sqrtf(kernels->dot(x, x, size) + L2_EPSILON);
        kernels->scale(x, x, 1 / (head < a->delta_key_heads ? length * sqrtf((float)size) : length), size);
    }
    for (int tap = 0; span->draft_rows && tap < a->conv_taps - 1; tap++)
        memcpy(history + tap * channels, kept[tap], bytes);
}

static void convolve_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const delta_net *job = context;
    const int heads = bq_conv_channels(&job->engine->architecture) / job->engine->architecture.delta_head_size;
    for (int item = begin; item < end; item++) convolve_head(job, item / heads, item % heads);
}

static double softplus(double x) { return x > 20 ? x : bq_log(1 + bq_exp(x)); }

// A tiny decay is taken as none at all, so that the state never holds subnormal numbers, which are slow.
static float decay_of(double exponent) { return exponent < -40 ? 0 : (float)bq_exp(exponent); }

// Reads the head's inputs from the span's rows, and works out each token's decay, beta and overlap.
static void aim_at_tokens(const delta_net *job, int s, int head, bq_delta_head *rule, float *gains) {
    const bq_architecture *a = &job->engine->architecture;
    const bq_layer *layer = job->layer;
    const int size = a->delta_head_size, key_heads = a->delta_key_heads, ratio = a->delta_value_heads / key_heads;
    const int key_head = a->grouped_heads ? head / ratio : head % key_heads;
    const bool regroups = !a->grouped_heads && a->grouped_values && layer->mixer_out.signs;
    const float *row = bq_row(job->projected, job->batch->first_rows[s]);
    rule->queries = row + key_head * size;
    rule->keys = row + (key_heads + key_head) * size;
    rule->values = row + (2 * key_heads + head) * size;
    rule->out =
        bq_row(job->out, job->batch->first_rows[s]) + (regroups ? key_head * ratio + head / key_heads : head) * size;

    const float *alphas = row + bq_conv_channels(a) + bq_delta_width(a) + head;
    const float *raw_betas = alphas + bq_padded_rows(a->delta_value_heads);
    float *decays = gains, *betas = decays + rule->tokens, *overlaps = betas + rule->tokens;
    for (int t = 0; t < rule->tokens; t++) {
        const size_t at = t * rule->pitch;
        decays[t] = decay_of(layer->decay_rate[head] * softplus(alphas[at] + layer->decay_bias[head]));
        betas[t] = (float)(1 / (1 + bq_exp(-raw_betas[at])));
        overlaps[t] = job->engine->kernels->dot(rule->queries + at, rule->keys + at, size);
    }
    rule->decays = decays, rule->betas = betas, rule->overlaps = overlaps;
}

static void run_heads(void *context, int begin, int end, int thread) {
    const delta_net *job = context;
    const bq_architecture *a = &job->engine->architecture;
    const bq_kernel_table *kernels = job->engine->kernels;
    const int size = a->delta_head_size;
    for (int item = begin; item < end; item++) {
        const int s = item / a->delta_value_heads, head = item % a->delta_value_heads;
        const bq_span *span = &job->batch->spans[s];
        bq_delta_head rule = {.state = state_of(job, span) + head * matrix_floats(a),
                              .size = size,
                              .tokens = span->token_count,
                              .pitch = job->projected.pitch,
                              .out_pitch = job->out.pitch,
                              .replays = job->batch->replays[s],
                              .drafts = span->draft_rows,
                              .log = log_of(job, s, head),
                              .spare = bq_workspace(job->engine, thread)};
        if (rule.tokens) aim_at_tokens(job, s, head, &rule, rule.spare + SPARE_STRIP_FLOATS);
        kernels->delta_rule(&rule);

        for (int d = 0, t = rule.tokens - rule.drafts; d < rule.drafts; d++, t++) {
            bq_delta_change change = bq_delta_change_at(rule.log, size, d);
            memcpy(change.key, rule.keys + t * rule.pitch, size * sizeof(float));
            *change.decay = rule.decays[t];
        }
        for (int t = 0; t < rule.tokens; t++) {
            const float *gate =
                bq_row(job->projected, job->batch->first_rows[s] + t) + bq_conv_channels(a) + head * size;
            float *out = rule.out + t * rule.out_pitch;
            kernels->rms_norm(out, out, job->layer->delta_norm, a->norm_epsilon, size);
            kernels->silu_gate(out, out, gate, size);
        }
    }
}

void bq_delta_net(bq_engine *engine, const bq_layer *layer, const bq_batch *batch, bq_rows projected, bq_rows out) {
    const bq_architecture *a = &engine->architecture;
    delta_net job = {engine, layer, batch, projected, out};
    bq_run(engine, BQ_STAGE_DELTA_NET, convolve_heads, &job,
           batch->span_count * bq_conv_channels(a) / a->delta_head_size);
    bq_run(engine, BQ_STAGE_DELTA_NET, run_heads, &job, batch->span_count * a->delta_value_heads);
}
