// Two stages, each with one item per span and head: convolve and normalise; then run the recurrence and gate it.
// Prefill uses the same recurrence as decoding, since the chunked form would round differently.
#include "backends/cpu/delta_net.h"

#include <math.h>

#include "core/portable_math.h"

static const float L2_EPSILON = 1e-6f;
enum { SPARE_STRIP_FLOATS = BQ_MAX_HEAD_SIZE * BQ_DELTA_STRIP };

typedef struct {
    bq_engine *engine;
    const bq_layer *layer;
    const bq_delta_net_spec *spec;
    const bq_batch *batch;
} delta_net;

int bq_delta_workspace_bytes(int rows) { return sizeof(float) * (SPARE_STRIP_FLOATS + 3 * rows); }

// A value head's part of the state or the log; past the last head, the convolution's.
static float *state_of(const delta_net *job, const bq_batch_span *span, int head) {
    return (float *)(span->state + job->layer->state_at) + (size_t)head * job->spec->head_size * job->spec->head_size;
}

static float *log_of(const delta_net *job, const bq_batch_span *span, int head) {
    const size_t floats = job->engine->capacity.max_draft_rows * bq_delta_change_floats(job->spec->head_size);
    return span->log ? (float *)(span->log + job->layer->log_at) + head * floats : NULL;
}

static void convolve_head(const delta_net *job, const bq_batch_span *span, int head) {
    const bq_delta_net_spec *d = job->spec;
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const int size = d->head_size, channels = bq_conv_channels(d), certain = span->tokens - span->drafts;
    const size_t bytes = size * sizeof(float);
    const float *weights = job->layer->conv + head * size;
    float *history = state_of(job, span, d->value_heads) + head * size;
    float *log = log_of(job, span, d->value_heads), kept[BQ_MAX_CONV_TAPS][BQ_MAX_HEAD_SIZE];

    for (int r = 0; r < span->replays; r++) // only to move the history on
        kernels->convolve(log + r * channels + head * size, history, weights, channels, d->conv_kernel, size);
    for (int t = 0; t < span->tokens; t++) {
        float *x = bq_row(job->engine->projected, span->first_row + t) + head * size;
        for (int tap = 0; t == certain && tap < d->conv_kernel - 1; tap++)
            memcpy(kept[tap], history + tap * channels, bytes);
        if (t >= certain) memcpy(log + (t - certain) * channels + head * size, x, bytes);
        kernels->convolve(x, history, weights, channels, d->conv_kernel, size);
        if (head >= 2 * d->key_heads) continue;
        float length = sqrtf(kernels->dot(x, x, size) + L2_EPSILON);
        kernels->scale(x, x, 1 / (head < d->key_heads ? length * sqrtf((float)size) : length), size);
    }
    for (int tap = 0; span->drafts && tap < d->conv_kernel - 1; tap++)
        memcpy(history + tap * channels, kept[tap], bytes);
}

static void convolve_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const delta_net *job = context;
    const int heads = bq_conv_channels(job->spec) / job->spec->head_size;
    for (int item = begin; item < end; item++) convolve_head(job, &job->batch->spans[item / heads], item % heads);
}

static double softplus(double x) { return x > 20 ? x : bq_log(1 + bq_exp(x)); }

// A tiny decay is taken as none at all, so that the state never holds subnormal numbers, which are slow.
static float decay_of(double exponent) { return exponent < -40 ? 0 : (float)bq_exp(exponent); }

// Reads the head's inputs from the span's rows, and works out each token's decay, beta and overlap.
static void aim_at_tokens(const delta_net *job, const bq_batch_span *span, int head, bq_delta_head *rule,
                          float *gains) {
    const bq_delta_net_spec *d = job->spec;
    const bq_layer *layer = job->layer;
    const int size = d->head_size, key_heads = d->key_heads, ratio = d->value_heads / key_heads;
    const int key_head = d->grouped_heads ? head / ratio : head % key_heads;
    const float *row = bq_row(job->engine->projected, span->first_row);
    rule->queries = row + key_head * size;
    rule->keys = row + (key_heads + key_head) * size;
    rule->values = row + (2 * key_heads + head) * size;
    rule->out = bq_row(job->engine->mixed, span->first_row) +
                (layer->regroups ? key_head * ratio + head / key_heads : head) * size;

    const float *alphas = row + bq_conv_channels(d) + bq_delta_width(d) + head;
    const float *raw_betas = alphas + bq_padded_rows(d->value_heads);
    float *decays = gains, *betas = decays + rule->tokens, *overlaps = betas + rule->tokens;
    for (int t = 0; t < rule->tokens; t++) {
        const size_t at = t * rule->pitch;
        decays[t] = decay_of(layer->decay_rate[head] * softplus(alphas[at] + layer->decay_bias[head]));
        betas[t] = (float)(1 / (1 + bq_exp(-raw_betas[at])));
        overlaps[t] = bq_kernels_of(job->engine)->dot(rule->queries + at, rule->keys + at, size);
    }
    rule->decays = decays, rule->betas = betas, rule->overlaps = overlaps;
}

static void run_heads(void *context, int begin, int end, int thread) {
    const delta_net *job = context;
    const bq_delta_net_spec *d = job->spec;
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const int size = d->head_size;
    for (int item = begin; item < end; item++) {
        const bq_batch_span *span = &job->batch->spans[item / d->value_heads];
        const int head = item % d->value_heads;
        bq_delta_head rule = {.state = state_of(job, span, head),
                              .size = size,
                              .tokens = span->tokens,
                              .pitch = job->engine->projected.pitch,
                              .out_pitch = job->engine->mixed.pitch,
                              .replays = span->replays,
                              .drafts = span->drafts,
                              .log = log_of(job, span, head),
                              .spare = bq_workspace(job->engine, thread)};
        if (rule.tokens) aim_at_tokens(job, span, head, &rule, rule.spare + SPARE_STRIP_FLOATS);
        kernels->delta_rule(&rule);

        for (int draft = 0, t = rule.tokens - rule.drafts; draft < rule.drafts; draft++, t++) {
            bq_delta_change change = bq_delta_change_at(rule.log, size, draft);
            memcpy(change.key, rule.keys + t * rule.pitch, size * sizeof(float));
            *change.decay = rule.decays[t];
        }
        for (int t = 0; t < rule.tokens; t++) {
            const float *gate = bq_row(job->engine->projected, span->first_row + t) + bq_conv_channels(d) + head * size;
            float *out = rule.out + t * rule.out_pitch;
            bq_normalise(job->engine, out, out, job->layer->delta_norm, size);
            kernels->activate(out, (bq_biased){.values = out}, (bq_biased){.values = gate}, BQ_SILU, size);
        }
    }
}

void bq_delta_net(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    const bq_delta_net_spec *d = &layer->spec.delta_net;
    delta_net job = {engine, layer, d, batch};
    bq_run(engine, BQ_STAGE_DELTA_NET, convolve_heads, &job, batch->span_count * (bq_conv_channels(d) / d->head_size));
    bq_run(engine, BQ_STAGE_DELTA_NET, run_heads, &job, batch->span_count * d->value_heads);
}
