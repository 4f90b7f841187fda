// Gated DeltaNet, with the state and log of model/delta_state.h. Value heads share their keys' convolution history, so
// the convolution is a launch of its own. The rest reads and writes the state once per span.
#pragma once

#include "common.cuh"
#include "core/portable_math.c"

namespace {

constexpr int TAPS = BQ_MAX_CONV_TAPS, DELTA_TOKENS = 8, CONV_THREADS = 128, CONV_TOKENS = 8;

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

// Both in doubles, which are slow, so each has a thread of its own.
__device__ void work_out_gain(const bq_gpu_mixer &job, int row, int head, bool is_beta) {
    const float bias = job.layer.decay_bias[head], rate = job.layer.decay_rate[head];
    float *gain = is_beta ? beta_at(job, row, head) : decay_at(job, row, head);
    wait_for_earlier_launches();
    if (is_beta) {
        *gain = (float)(1 / (1 + bq_exp(-*gain)));
    } else {
        const double alpha = *gain + bias, exponent = rate * (alpha > 20 ? alpha : bq_log(1 + bq_exp(alpha)));
        *gain = exponent < -40 ? 0 : (float)bq_exp(exponent);
    }
}

// A thread per channel.
__device__ void convolve(const bq_gpu_mixer &job, const bq_batch_span span, int channel) {
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    const int channels = conv_channels(d), heads = d.value_heads, certain = span.tokens - span.drafts;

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
    const auto keep_history = [&] {
        UNROLL for (int i = 1; i < TAPS; i++) {
            if (i > unused) history[(i - unused - 1) * channels] = window[i];
        }
    };
    const auto place = [&](int t) { return row_of(job.projected, span.first_row + t) + channel; };
    for (int r = 0; r < span.replays; r++) push(log[r * channels + channel]);
    wait_for_earlier_launches();
    if (!certain) keep_history();
    for (int first = 0; first < span.tokens; first += CONV_TOKENS) {
        float inputs[CONV_TOKENS]; // all are on their way at once
        UNROLL for (int i = 0; i < CONV_TOKENS; i++) inputs[i] = first + i < span.tokens ? *place(first + i) : 0;
        UNROLL for (int k = 0; k < CONV_TOKENS; k++) {
            const int t = first + k;
            if (t >= span.tokens) break;
            if (t >= certain) log[(t - certain) * channels + channel] = inputs[k];
            push(inputs[k]);
            float sum = 0;
            UNROLL for (int i = 0; i < TAPS; i++) {
                sum = i <= unused ? window[i] * weights[i] : fmaf(window[i], weights[i], sum);
            }
            *place(t) = times_sigmoid(sum, sum);
            if (t == certain - 1) keep_history();
        }
    }
}

__host__ __device__ int conv_blocks(const bq_gpu_mixer &job) {
    return ceil_div(conv_channels(job.layer.spec.delta_net), CONV_THREADS);
}

__host__ __device__ int gain_blocks(const bq_gpu_mixer &job) {
    return ceil_div(job.batch.row_count * job.layer.spec.delta_net.value_heads, CONV_THREADS);
}

// The blocks of the decays, then those of the betas, then each span's of the convolution.
__global__ void __launch_bounds__(CONV_THREADS) prepare_delta_heads(JOB(bq_gpu_mixer)) {
    let_next_launch_start();
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    const int gains = gain_blocks(job), block = blockIdx.x;
    if (block < 2 * gains) {
        const int i = block % gains * CONV_THREADS + thread_id();
        if (i < job.batch.row_count * d.value_heads)
            work_out_gain(job, i / d.value_heads, i % d.value_heads, block >= gains);
    } else {
        const int own = block - 2 * gains, channel = own % conv_blocks(job) * CONV_THREADS + thread_id();
        if (channel < conv_channels(d)) convolve(job, job.batch.spans[own / conv_blocks(job)], channel);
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

// A head's values as half a warp holds them, which is as the CPU's lanes do.
template <int SIZE> struct Lanes {
    float own[SIZE / LANES];

    __device__ explicit Lanes(const float *x) {
        UNROLL for (int i = 0; i < SIZE / LANES; i++) own[i] = x[i * LANES + thread_id() % LANES];
    }

    __device__ float dot(const Lanes &other) const {
        float sum = 0;
        UNROLL for (int i = 0; i < SIZE / LANES; i++) sum = fmaf(own[i], other.own[i], sum);
        return sum_of_lanes(sum);
    }

    __device__ void normalise(float *to, float squares, float divisor) {
        const float factor = 1 / (sqrtf(squares + 1e-6f) * divisor);
        UNROLL for (int i = 0; i < SIZE / LANES; i++) to[i * LANES + thread_id() % LANES] = own[i] *= factor;
    }
};

// What a value head needs of some tokens.
template <int SIZE> struct DeltaTokens {
    Pack<float, SIZE> queries[DELTA_TOKENS], keys[DELTA_TOKENS], values[DELTA_TOKENS], gates[DELTA_TOKENS];

    // A last odd token comes twice, since the halves of a warp go in step.
    __device__ void fetch(const bq_gpu_mixer &job, int first_row, int count, int head, int key_head) {
        const bq_delta_net_spec &d = job.layer.spec.delta_net;
        const int column = thread_id() % (SIZE / 4) * 4;
        for (int t = thread_id() / (SIZE / 4); t < count + count % 2; t += 4) {
            const float *row = row_of(job.projected, first_row + least(t, count - 1)) + column;
            begin_copy(queries[t].at + column, row + key_head * SIZE);
            begin_copy(keys[t].at + column, row + (d.key_heads + key_head) * SIZE);
            begin_copy(values[t].at + column, row + (2 * d.key_heads + head) * SIZE);
            begin_copy(gates[t].at + column, row + conv_channels(d) + head * SIZE);
        }
        close_copies();
    }
};

// After the convolution, a block per value head and span: replay, the L2 norms, the recurrence, the output's norm and
// its gate. Tokens go through shared memory eight at a time, and half a warp does each one's norms.
template <int SIZE> __global__ void __launch_bounds__(SIZE, 1) run_delta_heads(JOB(bq_gpu_mixer)) {
    __shared__ DeltaTokens<SIZE> stages[2];
    __shared__ float decays[DELTA_TOKENS], betas[DELTA_TOKENS], overlaps[DELTA_TOKENS], factors[DELTA_TOKENS];
    let_next_launch_start();
    const bq_delta_net_spec &d = job.layer.spec.delta_net;
    const bq_batch_span span = job.batch.spans[blockIdx.y];
    const int head = blockIdx.x, own = thread_id(), key_heads = d.key_heads;
    const int ratio = d.value_heads / key_heads, key_head = d.grouped_heads ? head / ratio : head % key_heads;
    const int tokens = span.tokens, certain = tokens - span.drafts, half = own / LANES % 2;
    float *stored =
        (float *)(span.state + job.layer.state_at) + ((size_t)head * SIZE + warp_id() * WARP) * SIZE + lane_id();
    float *log = log_at(job, span, head);
    const float norm_weight = job.layer.delta_norm.weights[own];
    const int out_column = (job.layer.regroups ? key_head * ratio + head / key_heads : head) * SIZE + own;

    Column<SIZE> column;
    column.read(stored);
    for (int r = 0; r < span.replays; r++) {
        const float *change = log + r * job.change_floats;
        stages->keys->at[own] = change[own];
        __syncthreads();
        column.change(stages->keys->at, change[2 * SIZE], change[SIZE + own]);
        __syncthreads();
    }
    wait_for_earlier_launches();
    if (!tokens) column.write(stored);

    float next_decay = 0, next_beta = 0;
    const auto fetch = [&](int first) {
        const int count = least(DELTA_TOKENS, tokens - first), first_row = span.first_row + first;
        stages[first / DELTA_TOKENS % 2].fetch(job, first_row, count, head, key_head);
        if (own < count)
            next_decay = *decay_at(job, first_row + own, head), next_beta = *beta_at(job, first_row + own, head);
    };
    fetch(0);
    for (int first = 0; first < tokens; first += DELTA_TOKENS) {
        const int count = least(DELTA_TOKENS, tokens - first);
        auto &[queries, keys, values, gates] = stages[first / DELTA_TOKENS % 2];
        if (own < count) decays[own] = next_decay, betas[own] = next_beta;
        wait_for_copies();
        __syncthreads();
        if (first + count < tokens) fetch(first + count);
        for (int t = own / LANES; t - half < count; t += SIZE / LANES) {
            Lanes<SIZE> query(queries[t].at), key(keys[t].at);
            const float query_squares = query.dot(query), key_squares = key.dot(key);
            query.normalise(queries[t].at, query_squares, sqrtf((float)SIZE));
            key.normalise(keys[t].at, key_squares, 1);
            const float overlap = query.dot(key);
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
            const Lanes<SIZE> x(values[t].at);
            const float factor = rms_factor(x.dot(x), SIZE, job.layer.delta_norm.epsilon);
            if (own % LANES == 0) factors[t] = factor;
        }
        __syncthreads();
#pragma unroll 2
        for (int t = 0; t < count; t++) {
            const float gate = gates[t].at[own];
            row_of(job.out, span.first_row + first + t)[out_column] =
                times_sigmoid(values[t].at[own] * factors[t] * norm_weight * gate, gate);
        }
    }
}

void delta_net(bq_gpu_stream *stream, const bq_gpu_mixer *job) {
    const bq_delta_net_spec &d = job->layer.spec.delta_net;
    const int size = d.head_size, spans = job->batch.span_count;
    const auto kernel = size == 32 ? run_delta_heads<32> : size == 64 ? run_delta_heads<64> : run_delta_heads<128>;
    launch(stream, prepare_delta_heads, 2 * gain_blocks(*job) + spans * conv_blocks(*job), CONV_THREADS, job);
    launch(stream, kernel, dim3(d.value_heads, spans), size, job);
}

} // namespace
