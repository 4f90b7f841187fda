// Two stages, each with one item per span and head: convolve and normalise; then run the recurrence and gate it.
// Prefill uses the same recurrence as decoding, since the chunked form would round differently.
#include "engine/delta_net.h"

#include <math.h>

#include "core/portable_math.h"

static const float L2_EPSILON = 1e-6f;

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

size_t bq_delta_workspace_bytes(int rows) { return 3 * sizeof(float) * rows; }

static float *state_of(const delta_net *job, const bq_span *span) {
    const bq_engine *engine = job->engine;
    return (float *)(engine->states.base + span->state * engine->sizes.state_bytes +
                     job->layer->index_of_kind * bq_delta_state_bytes(&engine->architecture));
}

static void convolve_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const delta_net *job = context;
    const bq_architecture *a = &job->engine->architecture;
    const bq_kernel_table *kernels = job->engine->kernels;
    const int size = a->delta_head_size, channels = bq_conv_channels(a), heads = channels / size;
    for (int item = begin; item < end; item++) {
        const int s = item / heads, head = item % heads;
        const bq_span *span = &job->batch->spans[s];
        float *history = state_of(job, span) + a->delta_value_heads * matrix_floats(a) + head * size;
        for (int t = 0; t < span->token_count; t++) {
            float *x = bq_row(job->projected, job->batch->first_rows[s] + t) + head * size;
            kernels->convolve(x, history, job->layer->conv + head * size, channels, a->conv_taps, size);
            if (head >= 2 * a->delta_key_heads) continue;
            float length = sqrtf(kernels->dot(x, x, size) + L2_EPSILON);
            kernels->scale(x, x, 1 / (head < a->delta_key_heads ? length * sqrtf((float)size) : length), size);
        }
    }
}

static double softplus(double x) { return x > 20 ? x : bq_log(1 + bq_exp(x)); }

// A tiny decay is taken as none at all, so that the state never holds subnormal numbers, which are slow.
static float decay_of(double exponent) { return exponent < -40 ? 0 : (float)bq_exp(exponent); }

static void run_heads(void *context, int begin, int end, int thread) {
    const delta_net *job = context;
    const bq_layer *layer = job->layer;
    const bq_architecture *a = &job->engine->architecture;
    const bq_kernel_table *kernels = job->engine->kernels;
    const int size = a->delta_head_size, key_heads = a->delta_key_heads, value_heads = a->delta_value_heads;
    const size_t pitch = job->projected.pitch;
    for (int item = begin; item < end; item++) {
        const int s = item / value_heads, head = item % value_heads, key_head = head % key_heads;
        const bq_span *span = &job->batch->spans[s];
        const float *queries = bq_row(job->projected, job->batch->first_rows[s]), *keys = queries + key_heads * size;
        const float *values = keys + key_heads * size, *gates = values + bq_delta_width(a);
        const float *alphas = gates + bq_delta_width(a), *raw_betas = alphas + bq_padded_rows(value_heads);
        queries += key_head * size, keys += key_head * size;

        float *decays = bq_workspace(job->engine, thread);
        float *betas = decays + span->token_count, *overlaps = betas + span->token_count;
        for (int t = 0; t < span->token_count; t++) {
            decays[t] =
                decay_of(layer->decay_rate[head] * softplus(alphas[t * pitch + head] + layer->decay_bias[head]));
            betas[t] = (float)(1 / (1 + bq_exp(-raw_betas[t * pitch + head])));
            overlaps[t] = kernels->dot(queries + t * pitch, keys + t * pitch, size);
        }

        const bool regroups = a->grouped_values && layer->mixer_out.signs;
        const int out_head = regroups ? key_head * (value_heads / key_heads) + head / key_heads : head;
        float *out = bq_row(job->out, job->batch->first_rows[s]) + out_head * size;
        kernels->delta_rule(&(bq_delta_head){.state = state_of(job, span) + head * matrix_floats(a),
                                             .size = size,
                                             .tokens = span->token_count,
                                             .queries = queries,
                                             .keys = keys,
                                             .values = values + head * size,
                                             .pitch = pitch,
                                             .decays = decays,
                                             .betas = betas,
                                             .overlaps = overlaps,
                                             .out = out,
                                             .out_pitch = job->out.pitch});
        for (int t = 0; t < span->token_count; t++, out += job->out.pitch) {
            kernels->rms_norm(out, out, layer->delta_norm, a->norm_epsilon, size);
            kernels->silu_gate(out, out, gates + t * pitch + head * size, size);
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
