// Gated DeltaNet, with the state and log of model/delta_state.h. Value heads share their keys' convolution history, so
// the convolution is a phase of its own. The rest reads and writes the state once per span.
#pragma once

#include "core/portable_math.c"
#include "phases.cuh"

namespace {

constexpr int TAPS = BQ_MAX_CONV_TAPS, DELTA_TOKENS = 8;

__host__ __device__ int conv_channels(const bq_delta_net_spec &d) {
    return (2 * d.key_heads + d.value_heads) * d.head_size;
}

// A row's alphas and betas, which become its decays and betas.
__device__ float *decay_at(const bq_gpu_mixer &job, int row, int head) {
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    return row_of(job.projected, row) + conv_channels(d) + d.value_heads * d.head_size + head;
}

__device__ float *beta_at(const bq_gpu_mixer &job, int row, int head) {
    return decay_at(job, row, head) + ceil_div(job.layer.spec.delta_net.value_heads, PANEL_ROWS) * PANEL_ROWS;
}

// A value head's logged changes; past the last head, the convolution's inputs.
__device__ float *log_at(const bq_gpu_mixer &job, const bq_batch_span &span, int head) {
    return span.log ? (float *)(span.log + job.layer.log_at) + (size_t)head * job.logged_drafts * job.change_floats
                    : nullptr;
}

__device__ void work_out_gains(const bq_gpu_mixer &job, int row, int head) {
    float *decay = decay_at(job, row, head), *beta = beta_at(job, row, head);
    const double alpha = *decay + job.layer.decay_bias[head];
    const double exponent = job.layer.decay_rate[head] * (alpha > 20 ? alpha : bq_log(1 + bq_exp(alpha)));
    *decay = exponent < -40 ? 0 : (float)bq_exp(exponent);
    *beta = (float)(1 / (1 + bq_exp(-*beta)));
}

// A thread per channel. The threads also share out the span's gains.
__device__ void convolve(const bq_gpu_mixer &job, const bq_batch_span span, int channel) {
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    const int channels = conv_channels(d), heads = d.value_heads, certain = span.tokens - span.drafts;
    for (int i = channel; i < span.tokens * heads; i += channels)
        work_out_gains(job, span.first_row + i / heads, i % heads);

    // The taps fill the end of the window, so that every index is a constant and the arrays stay in registers.
    const int unused = TAPS - d.conv_kernel;
    float *history = (float *)(span.state + job.layer.state_at) + (size_t)heads * d.head_size * d.head_size + channel;
    float *log = log_at(job, span, heads), window[TAPS], weights[TAPS];
    UNROLL for (int i = 0; i < TAPS; i++) {
        weights[i] = i >= unused ? job.layer.conv[(i - unused) * channels + channel] : 0;
        window[i] = i > unused ? history[(i - unused - 1) * channels] : 0;
    }
    const auto push = [&](float x) {
        UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[i + 1];
        window[TAPS - 1] = x;
    };
    for (int r = 0; r < span.replays; r++) push(log[r * channels + channel]);
    for (int t = 0;; t++) {
        UNROLL for (int i = 1; i < TAPS; i++) {
            if (t == certain && i > unused) history[(i - unused - 1) * channels] = window[i];
        }
        if (t == span.tokens) return;
        float *x = row_of(job.projected, span.first_row + t) + channel, sum = 0;
        if (t >= certain) log[(t - certain) * channels + channel] = *x;
        push(*x);
        UNROLL for (int i = 0; i < TAPS; i++) {
            sum = i <= unused ? window[i] * weights[i] : fmaf(window[i], weights[i], sum);
        }
        *x = times_sigmoid(sum, sum);
    }
}

// One column of a value head's state, in a thread's registers.
template <int SIZE> struct Column {
    float state[SIZE];

    __device__ void read(const float *from) { UNROLL for (int i = 0; i < SIZE; i++) state[i] = from[i * WARP]; }
    __device__ void write(float *to) const { UNROLL for (int i = 0; i < SIZE; i++) to[i * WARP] = state[i]; }

    __device__ void change(const float *key, float decay, float update) {
        UNROLL for (int i = 0; i < SIZE; i++) state[i] = fmaf(key[i], update, state[i] * decay);
    }

    __device__ float times(const float *x) const {
        float sum = 0;
        UNROLL for (int i = 0; i < SIZE; i++) sum = fmaf(state[i], x[i], sum);
        return sum;
    }
};

// By half a warp, whose lanes each touch only their own elements.
template <int SIZE> __device__ void normalise(float *x, float divisor) {
    const float factor = 1 / (sqrtf(dot(x, x, SIZE) + 1e-6f) * divisor);
    for (int i = thread_id() % LANES; i < SIZE; i += LANES) x[i] *= factor;
}

// After the convolution, a block per value head and span: replay, the L2 norms, the recurrence, the output's norm and
// its gate. Tokens go through shared memory eight at a time, and half a warp does each one's norms.
template <int SIZE> __global__ void __launch_bounds__(SIZE, 1) run_delta_heads(JOB(bq_gpu_mixer)) {
    __shared__ Pack<float, SIZE> queries[DELTA_TOKENS], keys[DELTA_TOKENS], values[DELTA_TOKENS];
    __shared__ float decays[DELTA_TOKENS], betas[DELTA_TOKENS], overlaps[DELTA_TOKENS];
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    share_out(job.phases, gridDim.x * gridDim.y, [&](int item) {
        convolve(job, job.batch.spans[item / gridDim.x], item % gridDim.x * SIZE + thread_id());
    });
    if ((int)blockIdx.x >= d.value_heads) return;
    const bq_batch_span &span = job.batch.spans[blockIdx.y];
    const int head = blockIdx.x, own = thread_id(), key_heads = d.key_heads;
    const int ratio = d.value_heads / key_heads, key_head = d.grouped_heads ? head / ratio : head % key_heads;
    const int tokens = span.tokens, certain = tokens - span.drafts, half = own / LANES % 2;
    float *stored =
        (float *)(span.state + job.layer.state_at) + ((size_t)head * SIZE + warp_id() * WARP) * SIZE + lane_id();
    float *log = log_at(job, span, head);

    Column<SIZE> column;
    column.read(stored);
    for (int r = 0; r < span.replays; r++) {
        const float *change = log + r * job.change_floats;
        keys[0].at[own] = change[own];
        __syncthreads();
        column.change(keys[0].at, change[2 * SIZE], change[SIZE + own]);
        __syncthreads();
    }
    if (!tokens) column.write(stored);

    for (int first = 0; first < tokens; first += DELTA_TOKENS) {
        const int count = least(DELTA_TOKENS, tokens - first), first_row = span.first_row + first;
        for (int t = 0; t < count + count % 2; t++) { // an even number, since the halves of a warp go in step
            const float *row = row_of(job.projected, first_row + least(t, count - 1)) + own;
            queries[t].at[own] = row[key_head * SIZE];
            keys[t].at[own] = row[(key_heads + key_head) * SIZE];
            values[t].at[own] = row[(2 * key_heads + head) * SIZE];
        }
        if (own < count)
            decays[own] = *decay_at(job, first_row + own, head), betas[own] = *beta_at(job, first_row + own, head);
        __syncthreads();
        for (int t = own / LANES; t - half < count; t += SIZE / LANES) {
            normalise<SIZE>(queries[t].at, sqrtf((float)SIZE));
            normalise<SIZE>(keys[t].at, 1);
            const float overlap = dot(queries[t].at, keys[t].at, SIZE);
            if (own % LANES == 0) overlaps[t] = overlap;
        }
        __syncthreads();
        for (int t = 0; t < count; t++) {
            const float decay = decays[t], by_key = column.times(keys[t].at), by_query = column.times(queries[t].at);
            const float update = betas[t] * (values[t].at[own] - decay * by_key);
            values[t].at[own] = fmaf(overlaps[t], update, decay * by_query);
            __syncwarp(); // so that the key is read again: beside the state, the registers have no room for it
            column.change(keys[t].at, decay, update);
            if (first + t == certain - 1) column.write(stored); // drafts change only the registers and the log
            if (first + t < certain) continue;
            float *change = log + (first + t - certain) * job.change_floats;
            change[own] = keys[t].at[own], change[SIZE + own] = update;
            if (!own) change[2 * SIZE] = decay;
        }
        __syncthreads();
        for (int t = own / LANES; t - half < count; t += SIZE / LANES) {
            const float *x = values[t].at, factor = rms_factor(dot(x, x, SIZE), SIZE, job.layer.delta_norm.epsilon);
            if (t >= count) continue;
            const float *gates = row_of(job.projected, first_row + t) + conv_channels(d) + head * SIZE;
            float *out = row_of(job.out, first_row + t) +
                         (job.layer.regroups ? key_head * ratio + head / key_heads : head) * SIZE;
            for (int i = own % LANES; i < SIZE; i += LANES)
                out[i] = times_sigmoid(x[i] * factor * job.layer.delta_norm.weights[i] * gates[i], gates[i]);
        }
        __syncthreads();
    }
}

void delta_net(bq_gpu_stream *stream, const bq_gpu_mixer *job) {
    const int size = job->layer.spec.delta_net.head_size, heads = conv_channels(job->layer.spec.delta_net) / size;
    const auto kernel = size == 32 ? run_delta_heads<32> : size == 64 ? run_delta_heads<64> : run_delta_heads<128>;
    launch(stream, kernel, dim3(heads, job->batch.span_count), size, job);
}

} // namespace
