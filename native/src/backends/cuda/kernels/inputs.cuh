// A product's input: its norm or activation, signs, Hadamard transform and quantisation, all in one. A thread holds
// four neighbouring values of a row, and a block whole runs of the transform.
#pragma once

#include "weights.cuh"

namespace {

using Four = Pack<float, 4>;
constexpr int LEAST_STRETCH = 1024, INPUT_ROOM = 2 * BQ_GPU_LARGEST_HADAMARD;

// As hadamard(). Partners are in one thread at first, then in one warp, and then meet in shared memory.
__device__ void transform(Four &x, int block, Four *room) {
    const float factor = 1 / sqrtf((float)block);
    const float a = x.at[0] * factor, b = x.at[1] * factor, c = x.at[2] * factor, d = x.at[3] * factor;
    x = {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
    for (int distance = 1, side = 0; 4 * distance < block; distance *= 2) {
        Four other;
        if (distance < WARP) {
            UNROLL for (int i = 0; i < 4; i++) other.at[i] = __shfl_xor_sync(WHOLE_WARP, x.at[i], distance);
        } else {
            side ^= BQ_GPU_LARGEST_HADAMARD / 4;
            room[side + thread_id()] = x;
            __syncthreads();
            other = room[side + (thread_id() ^ distance)];
        }
        const float sign = thread_id() & distance ? -1 : 1;
        UNROLL for (int i = 0; i < 4; i++) x.at[i] = fmaf(x.at[i], sign, other.at[i]);
    }
}

// Combines the numbers of the lanes that hold a group.
template <class Combine> __device__ int over_group(int own, int group, Combine combine) {
    for (int distance = 1; 4 * distance < group; distance *= 2)
        own = combine(own, __shfl_xor_sync(WHOLE_WARP, own, distance));
    return own;
}

struct Quantized {
    Pack<int8_t, 4> codes;
    GroupHeader header;

    __device__ Quantized(const Four &x, int group) {
        int magnitude = 0, sum = 0;
        UNROLL for (int i = 0; i < 4; i++) magnitude = most(magnitude, Rounding::magnitude(x.at[i]));
        const Rounding rounding(over_group(magnitude, group, [](int a, int b) { return most(a, b); }));
        UNROLL for (int i = 0; i < 4; i++) sum += codes.at[i] = rounding.code(x.at[i]);
        header = {rounding.scale(), over_group(sum, group, [](int a, int b) { return a + b; })};
    }
};

// A block per row, stretch of columns and form. Each works out the whole row's norm for itself.
__global__ void __launch_bounds__(BQ_GPU_LARGEST_HADAMARD / 4) prepare_inputs(JOB(bq_gpu_product)) {
    alignas(Four) __shared__ float room[INPUT_ROOM];
    let_next_launch_start();
    const bq_input &input = job.input;
    const bq_gpu_form &form = job.forms[blockIdx.z];
    // Threads past the row's end go through the motions with its last values.
    const int row = blockIdx.x, own = 4 * (blockIdx.y * thread_count() + thread_id());
    const int column = least(own, job.columns - 4);
    const float *values = row_of(input.rows, row);
    const Four norm = input.norm.weights ? load<float, 4>(input.norm.weights + column) : Four{};
    const Four signs = form.signs ? load<float, 4>(form.signs + column) : Four{};
    wait_for_earlier_launches();

    Four x = load<float, 4>(values + column);
    if (input.norm.weights) {
        const float factor = staged_rms_factor(room, job.columns, input.norm.epsilon, [&](int first, int count) {
            begin_copies(room, values + first, count * (int)sizeof(float));
            close_copies();
            wait_for_copies();
        });
        UNROLL for (int i = 0; i < 4; i++) x.at[i] = x.at[i] * factor * norm.at[i];
    }
    if (input.gates) { // SiLU, the only activation that `measure` lets through
        const Four gates = load<float, 4>(input.gates + row * input.rows.pitch + column);
        UNROLL for (int i = 0; i < 4; i++) x.at[i] = times_sigmoid(x.at[i] * gates.at[i], gates.at[i]);
    }
    if (form.signs) {
        UNROLL for (int i = 0; i < 4; i++) x.at[i] *= signs.at[i];
        transform(x, job.hadamard_block, (Four *)room);
    }

    const size_t at = ((size_t)row * job.columns + column) / 4;
    if (!form.group) {
        if (own == column) ((Four *)form.values)[at] = x;
        return;
    }
    const Quantized quantized(x, form.group);
    if (own != column) return;
    ((Pack<int8_t, 4> *)form.values)[at] = quantized.codes;
    GroupHeader *headers = (GroupHeader *)(form.values + (size_t)input.count * job.columns);
    if (!(column & (form.group - 1))) headers[column / form.group * header_rows(input.count) + row] = quantized.header;
}

void prepare(bq_gpu_stream *stream, const bq_gpu_product *job) {
    const int stretch = least(most(LEAST_STRETCH, job->hadamard_block), round_up(job->columns, 4 * WARP));
    launch(stream, prepare_inputs, dim3(job->input.count, ceil_div(job->columns, stretch), job->form_count),
           stretch / 4, job);
}

} // namespace
