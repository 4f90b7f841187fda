// A row of `projected` is b, c and u. The layer's state is the last [taps - 1] rows of b * u, and its log is the
// drafts'.
#include "backends/cpu/short_conv.h"

enum { ITEM_CHANNELS = 256 };

typedef struct {
    const bq_engine *engine;
    const bq_layer *layer;
    const bq_batch *batch;
} short_conv;

static void convolve_channels(const short_conv *job, const bq_batch_span *span, int first, int count) {
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const size_t width = job->engine->architecture.width, bytes = count * sizeof(float);
    const int taps = job->layer->spec.short_conv.conv_kernel, certain = span->tokens - span->drafts;
    float *state = (float *)(span->state + job->layer->state_at) + first;
    float *log = span->log ? (float *)(span->log + job->layer->log_at) + first : NULL;
    // The input of token t lies at (t + shift) % taps.
    float inputs[BQ_MAX_CONV_TAPS][ITEM_CHANNELS];
    const int shift = taps - 1 + span->replays;

    for (int i = 0; i < shift; i++)
        memcpy(inputs[i % taps], i < taps - 1 ? state + i * width : log + (i - taps + 1) * width, bytes);
    for (int t = 0;; t++) {
        for (int i = 0; t == certain && i < taps - 1; i++)
            memcpy(state + i * width, inputs[(t + shift + 1 + i) % taps], bytes);
        if (t == span->tokens) return;
        const float *row = bq_row(job->engine->projected, span->first_row + t) + first;
        float *out = bq_row(job->engine->mixed, span->first_row + t) + first, *input = inputs[(t + shift) % taps];
        kernels->multiply(input, row, row + 2 * width, count);
        if (t >= certain) memcpy(log + (t - certain) * width, input, bytes);
        memset(out, 0, bytes);
        for (int tap = 0; tap < taps; tap++) {
            const float *x = inputs[(t + shift + 1 + tap) % taps], *weights = job->layer->conv + tap * width + first;
            for (int i = 0; i < count; i++) out[i] += x[i] * weights[i];
        }
        kernels->multiply(out, out, row + width, count);
    }
}

static void convolve_items(void *context, int begin, int end, int thread) {
    (void)thread;
    const short_conv *job = context;
    const int width = job->engine->architecture.width, parts = bq_ceil_div(width, ITEM_CHANNELS);
    for (int item = begin; item < end; item++) {
        const int first = item % parts * ITEM_CHANNELS;
        convolve_channels(job, &job->batch->spans[item / parts], first, bq_min(ITEM_CHANNELS, width - first));
    }
}

void bq_short_conv(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    bq_run(engine, BQ_STAGE_DELTA_NET, convolve_items, &(short_conv){engine, layer, batch},
           batch->span_count * bq_ceil_div(engine->architecture.width, ITEM_CHANNELS));
}
