// Kernels that work along one token's row: the embedding, the MTP head's hidden rows, and the rows that leave.
#pragma once

#include "weights.cuh"

namespace {

constexpr int ROW_THREADS = 1024, ROW_ROOM = 4096;

int threads_for(int columns) { return least(ROW_THREADS, ceil_div(columns, 4 * WARP) * WARP); }

__device__ float weight_of(const bq_gpu_matrix &matrix, int row, int column) {
    const Panel panel = {matrix.panels + row / PANEL_ROWS * matrix.panel_bytes};
    return with_layout(matrix.layout, [&]<class Reader>(Reader) {
        if constexpr (requires { Reader::BLOCKS; })
            return BlockGroup(matrix.blocks, panel, column / Reader::GROUP, Reader::GROUP)
                .weight(row % PANEL_ROWS, column % Reader::GROUP);
        else
            return Reader::weight(panel, row % PANEL_ROWS, column);
    });
}

// A block per row.
__global__ void __launch_bounds__(ROW_THREADS) embed_rows(JOB(bq_gpu_embedding)) {
    __shared__ float staging[ROW_ROOM];
    wait_for_earlier_launches();
    const bq_batch_row row = job.batch.rows[blockIdx.x];
    const int width = job.width;
    float *out = row_of(job.out, blockIdx.x);
    for (int i = thread_id(); i < width; i += thread_count()) out[i] = weight_of(job.table, row.token, i);
    if (job.signs) hadamard(out, job.hadamard_block, width);
    for (int i = thread_id(); i < width; i += thread_count())
        out[i] = (job.signs ? out[i] * job.signs[i] : out[i]) * job.scale;
    if (!job.norm.weights) return;
    const float factor = block_rms_factor(staging, width, job.norm.epsilon, [&](int i) { return out[i]; });
    for (int i = thread_id(); i < width; i += thread_count()) {
        out[i] = out[i] * factor * job.norm.weights[i];
        if (row.hidden_in) out[width + i] = row.hidden_in[i];
    }
}

// A block per row.
__global__ void __launch_bounds__(ROW_THREADS) keep_hidden_rows(JOB(bq_gpu_hidden)) {
    __shared__ float staging[ROW_ROOM];
    wait_for_earlier_launches();
    const int index = blockIdx.x;
    const float *x = row_of(job.residual, index);
    const float first = block_rms_factor(staging, job.width, job.final_norm.epsilon, [&](int i) { return x[i]; });
    const auto hidden = [&](int i) { return x[i] * first * job.final_norm.weights[i]; };
    const float second = block_rms_factor(staging, job.width, job.hidden_norm.epsilon, hidden);

    float *kept = job.batch.rows[index].hidden_out;
    const bool feeds_next = index + 1 < job.batch.row_count && !job.batch.rows[index + 1].hidden_in;
    for (int i = thread_id(); i < job.width; i += thread_count()) {
        const float value = hidden(i) * second * job.hidden_norm.weights[i];
        if (kept) kept[i] = value;
        if (feeds_next) row_of(job.halves, index + 1)[job.width + i] = value;
    }
}

// A thread per column. Rows only move up, so in this order none is overwritten before it is read.
__global__ void __launch_bounds__(ROW_THREADS) gather_rows(JOB(bq_gpu_gathering)) {
    wait_for_earlier_launches();
    const size_t column = blockIdx.x * ROW_THREADS + thread_id();
    for (int i = 0; column < job.rows.pitch && i < job.batch.output_count; i++)
        row_of(job.rows, i)[column] = row_of(job.rows, job.batch.outputs[i])[column];
}

void embed(bq_gpu_stream *stream, const bq_gpu_embedding *job) {
    launch(stream, embed_rows, job->batch.row_count, threads_for(job->width), job);
}

void keep_hidden(bq_gpu_stream *stream, const bq_gpu_hidden *job) {
    launch(stream, keep_hidden_rows, job->batch.row_count, threads_for(job->width), job);
}

void gather(bq_gpu_stream *stream, const bq_gpu_gathering *job) {
    launch(stream, gather_rows, ceil_div((int)job->rows.pitch, ROW_THREADS), ROW_THREADS, job);
}

} // namespace
