// Kernels that work along one token's row: the embedding, a product's input, and the MTP head's hidden rows.
#pragma once

#include "weights.cuh"

namespace {

constexpr int ROW_THREADS = 256, ROW_ROOM = BQ_GPU_LARGEST_HADAMARD;

int threads_for(int columns) { return least(ROW_THREADS, ceil_div(columns, 4 * WARP) * WARP); }

__device__ float weight_of(const bq_gpu_matrix &matrix, int row, int column) {
    const uint8_t *panel = matrix.panels + row / PANEL_ROWS * matrix.panel_bytes;
    row %= PANEL_ROWS;
    switch (matrix.layout) {
    case BQ_GPU_F32: return Floats<BQ_GPU_F32>::weight(panel, row, column);
    case BQ_GPU_F16: return Floats<BQ_GPU_F16>::weight(panel, row, column);
    case BQ_GPU_BF16: return Floats<BQ_GPU_BF16>::weight(panel, row, column);
    case BQ_GPU_2_BITS_128: return Ternary128::weight(panel, row, column);
    case BQ_GPU_2_BITS_64: return Ternary64::weight(panel, row, column);
    default: return Bytes::weight(panel, row, column);
    }
}

// A block per row.
__global__ void __launch_bounds__(ROW_THREADS) embed_rows(JOB(bq_gpu_embedding)) {
    __shared__ float staging[ROW_ROOM];
    const bq_gpu_row row = job.batch.rows[blockIdx.x];
    const int width = job.table.columns;
    float *out = row_of(job.out, blockIdx.x);
    for (int i = thread_id(); i < width; i += thread_count()) out[i] = weight_of(job.table, row.token, i);
    if (job.table.signs) {
        hadamard(out, job.hadamard_block, width);
        for (int i = thread_id(); i < width; i += thread_count()) out[i] *= job.table.signs[i];
    }
    if (!job.norm) return;
    const float factor = block_rms_factor(staging, width, job.epsilon, [&](int i) { return out[i]; });
    for (int i = thread_id(); i < width; i += thread_count()) {
        out[i] = out[i] * factor * job.norm[i];
        if (row.hidden_in) out[width + i] = row.hidden_in[i];
    }
}

// A block per row.
__global__ void __launch_bounds__(ROW_THREADS) keep_hidden_rows(JOB(bq_gpu_hidden)) {
    __shared__ float staging[ROW_ROOM];
    const int index = blockIdx.x;
    const float *x = row_of(job.residual, index);
    const float first = block_rms_factor(staging, job.width, job.epsilon, [&](int i) { return x[i]; });
    const auto hidden = [&](int i) { return x[i] * first * job.final_norm[i]; };
    const float second = block_rms_factor(staging, job.width, job.epsilon, hidden);

    float *kept = job.batch.rows[index].hidden_out;
    const bool feeds_next = index + 1 < job.batch.row_count && !job.batch.rows[index + 1].hidden_in;
    for (int i = thread_id(); i < job.width; i += thread_count()) {
        const float value = hidden(i) * second * job.hidden_norm[i];
        if (kept) kept[i] = value;
        if (feeds_next) row_of(job.halves, index + 1)[job.width + i] = value;
    }
}

__host__ __device__ int stretch_columns(const bq_gpu_input &job) { return most(1024, job.hadamard_block); }

// A warp per group.
__device__ void quantize(const float *x, int count, const bq_gpu_form &form, int8_t *codes, GroupHeader *headers) {
    for (int group = warp_id(); group < count / form.group; group += thread_count() / WARP) {
        const int first = group * form.group + lane_id(), end = (group + 1) * form.group;
        int magnitude = 0, sum = 0;
        for (int i = first; i < end; i += WARP) magnitude = most(magnitude, Rounding::magnitude(x[i]));
        const Rounding rounding(magnitude);
        for (int i = first; i < end; i += WARP) sum += codes[i] = rounding.code(x[i]);
        sum = __reduce_add_sync(WHOLE_WARP, sum);
        if (!lane_id()) headers[group] = {rounding.scale(), BQ_ROUNDER_BITS - form.offset * sum};
    }
}

// Norm or gate, signs, Hadamard transform and quantisation in one. A block per stretch of columns, row and form; each
// works out the whole row's norm for itself.
__global__ void __launch_bounds__(ROW_THREADS) prepare_input(JOB(bq_gpu_input)) {
    __shared__ float values[ROW_ROOM];
    const bq_gpu_form &form = job.forms[blockIdx.z];
    const int row = job.picks ? job.picks[blockIdx.y] : blockIdx.y;
    const int first = blockIdx.x * stretch_columns(job), count = least(stretch_columns(job), job.columns - first);
    const float *x = row_of(job.rows, row), *gates = job.gates ? job.gates + row * job.rows.pitch : nullptr;

    const float factor = job.norm ? block_rms_factor(values, job.columns, job.epsilon, [&](int i) { return x[i]; }) : 1;
    for (int i = first + thread_id(); i < first + count; i += thread_count()) {
        float value = x[i];
        if (job.norm) value = value * factor * job.norm[i];
        if (gates) value = times_sigmoid(value * gates[i], gates[i]);
        values[i - first] = form.signs ? value * form.signs[i] : value;
    }
    hadamard(values, form.signs ? job.hadamard_block : 1, count);

    const size_t at = (size_t)blockIdx.y * job.columns + first;
    if (form.group) {
        GroupHeader *headers = (GroupHeader *)(form.values + (size_t)job.count * job.columns);
        quantize(values, count, form, (int8_t *)form.values + at, headers + at / form.group);
    } else {
        for (int i = thread_id(); i < count; i += thread_count()) ((float *)form.values)[at + i] = values[i];
    }
}

void embed(bq_gpu_stream *stream, const bq_gpu_embedding *job) {
    launch(stream, embed_rows, job->batch.row_count, threads_for(job->table.columns), job);
}

void keep_hidden(bq_gpu_stream *stream, const bq_gpu_hidden *job) {
    launch(stream, keep_hidden_rows, job->batch.row_count, threads_for(job->width), job);
}

void prepare(bq_gpu_stream *stream, const bq_gpu_input *job) {
    const dim3 blocks(ceil_div(job->columns, stretch_columns(*job)), job->count, job->form_count);
    launch(stream, prepare_input, blocks, threads_for(job->columns), job);
}

} // namespace
