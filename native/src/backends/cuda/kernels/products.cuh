// Matrix products. Integer sums are exact, so they are shared out freely, by dp4a or by tensor cores. Each output's
// groups are then added by one thread in ascending order, as model/panels/layout.h defines.
#pragma once

#include "weights.cuh"

namespace {

constexpr int FEW_TOKENS = 8, FEW_WARPS = 16, ROUND_GROUPS = 32;
constexpr int MMA_TOKENS = 8, MANY_TILES = 4, MANY_WARPS = 4;
constexpr int FLOAT_WARPS = 8, FLOAT_SLICE_BYTES = 16 << 10;

// Panels are numbered through all of a job's matrices.
struct Panel {
    const uint8_t *weights, *form;
    int columns;

    __device__ Panel(const bq_gpu_product &job, int index) {
        int m = 0;
        while (index >= job.matrices[m].panel_count) index -= job.matrices[m++].panel_count;
        weights = job.matrices[m].panels + index * job.matrices[m].panel_bytes;
        form = job.forms[m], columns = job.matrices[m].columns;
    }

    __device__ const uint8_t *codes(int token) const { return form + (size_t)token * columns; }
    __device__ const GroupHeader *headers(int rows) const { return (const GroupHeader *)codes(rows); }
};

__device__ void write_sum(const bq_gpu_product &job, int token, int column, float sum) {
    float *out = row_of(job.out, token) + column;
    *out = job.add ? *out + sum : sum;
}

// For a few tokens, where only the stream of weights matters. A block per panel and a lane per row. In each round the
// warps take a few groups each, and then warp t adds token t's products.
template <class C, int TOKENS> __global__ void __launch_bounds__(FEW_WARPS *WARP) multiply_few(JOB(bq_gpu_product)) {
    __shared__ float products[ROUND_GROUPS][TOKENS][PANEL_ROWS], input_scales[ROUND_GROUPS][TOKENS];
    const Panel panel(job, blockIdx.x);
    const int groups = panel.columns / C::GROUP, row = lane_id();
    float total = 0;
    for (int first = 0; first < groups; first += ROUND_GROUPS) {
        const int count = least(ROUND_GROUPS, groups - first);
        for (int g = warp_id(); g < count; g += thread_count() / WARP) {
            const uint8_t *block = panel.weights + (size_t)(first + g) * C::BLOCK_BYTES;
            const float scale = C::scale(block, row);
            uint32_t words[C::LINES];
            UNROLL for (int i = 0; i < C::LINES; i++) words[i] = ((const uint32_t *)C::line(block, i))[row];
            UNROLL for (int t = 0; t < TOKENS; t++) {
                if (t >= job.rows) break;
                const GroupHeader header = panel.headers(job.rows)[t * groups + first + g];
                int sum = header.start;
                UNROLL for (int chunk = 0; chunk < C::GROUP / 16; chunk++) {
                    const auto input = load<int, 4>(panel.codes(t) + (first + g) * C::GROUP + 16 * chunk);
                    UNROLL for (int i = 0; i < 4; i++) {
                        const int quad = 4 * chunk + i;
                        sum = __dp4a((int)C::quad(words[quad / C::QUADS_PER_LINE], quad % C::QUADS_PER_LINE),
                                     input.at[i], sum);
                    }
                }
                products[g][t][row] = scaled(sum, scale);
                if (!row) input_scales[g][t] = header.scale;
            }
        }
        __syncthreads();
        if (warp_id() < job.rows)
            for (int g = 0; g < count; g++)
                total = fmaf(products[g][warp_id()][row], input_scales[g][warp_id()], total);
        __syncthreads();
    }
    if (warp_id() < job.rows) write_sum(job, warp_id(), blockIdx.x * PANEL_ROWS + row, total);
}

// A lane's share of one block for the tensor cores: a quarter of the columns of four neighbouring rows.
template <class C> struct Fragment {
    static constexpr int LINES = C::LINES / 4, QUADS = C::GROUP / 16;
    Pack<uint32_t, 4> lines[LINES];
    Pack<uint16_t, 4> scales;

    __device__ explicit Fragment(const uint8_t *block) {
        const int rows = lane_id() / 4 * 4, quarter = lane_id() % 4;
        scales = load<uint16_t, 4>(block + 2 * rows);
        UNROLL for (int i = 0; i < LINES; i++) {
            lines[i] = load<uint32_t, 4>(C::line(block, quarter * LINES + i) + 4 * rows);
        }
    }

    __device__ uint32_t quad(int row, int index) const {
        return C::quad(lines[index / C::QUADS_PER_LINE].at[row], index % C::QUADS_PER_LINE);
    }
};

// For many tokens. A warp takes one panel and 32 tokens. The instruction does not care which rows and columns stand
// where, so long as both sides agree: lane (g, t) gives it rows 4g..4g+3, in two calls, and the t-th quarter of the
// group's columns. Both are neighbours in memory, so no fragment is ever shuffled.
template <class C> __global__ void __launch_bounds__(MANY_WARPS *WARP) multiply_many(JOB(bq_gpu_product)) {
    constexpr int QUADS = Fragment<C>::QUADS;
    const int index = blockIdx.y * MANY_WARPS + warp_id(), first_token = blockIdx.x * MANY_TILES * MMA_TOKENS;
    if (index >= job.panel_count) return;
    const Panel panel(job, index);
    const int groups = panel.columns / C::GROUP, g = lane_id() / 4, t = lane_id() % 4, last = job.rows - 1;

    float totals[MANY_TILES][2][4] = {}; // [tile][token 2t or 2t + 1][row]
    Fragment<C> next(panel.weights);
    for (int group = 0; group < groups; group++) {
        const Fragment<C> weights = next;
        next = Fragment<C>(panel.weights + (size_t)least(group + 1, groups - 1) * C::BLOCK_BYTES);
        UNROLL for (int tile = 0; tile < MANY_TILES; tile++) {
            const int token = first_token + tile * MMA_TOKENS;
            if (token > last) break;
            const auto input =
                load<uint32_t, QUADS>(panel.codes(least(token + g, last)) + group * C::GROUP + t * 4 * QUADS);
            const GroupHeader headers[2] = {panel.headers(job.rows)[least(token + 2 * t, last) * groups + group],
                                            panel.headers(job.rows)[least(token + 2 * t + 1, last) * groups + group]};
            UNROLL for (int row = 0; row < 4; row += 2) {
                int sums[4] = {headers[0].start, headers[1].start, headers[0].start, headers[1].start};
                UNROLL for (int q = 0; q < QUADS; q += 2) {
                    const uint32_t a[4] = {weights.quad(row, q), weights.quad(row + 1, q), weights.quad(row, q + 1),
                                           weights.quad(row + 1, q + 1)};
                    const uint32_t b[2] = {input.at[q], input.at[q + 1]};
                    mma_16x8x32(sums, a, b);
                }
                UNROLL for (int i = 0; i < 4; i++) {
                    float &total = totals[tile][i % 2][row + i / 2];
                    total =
                        fmaf(scaled(sums[i], from_f16(weights.scales.at[row + i / 2])), headers[i % 2].scale, total);
                }
            }
        }
    }
    UNROLL for (int tile = 0; tile < MANY_TILES; tile++) {
        UNROLL for (int i = 0; i < 8; i++) {
            const int token = first_token + tile * MMA_TOKENS + 2 * t + i / 4;
            if (token <= last) write_sum(job, token, index * PANEL_ROWS + 4 * g + i % 4, totals[tile][i / 4][i % 4]);
        }
    }
}

// Float weights have one chain of FMAs per output. A block per panel and a warp per token; all threads fetch the next
// slice into registers while the chains run over this one.
template <class F> __global__ void __launch_bounds__(FLOAT_WARPS *WARP) multiply_floats(JOB(bq_gpu_product)) {
    using Piece = Pack<uint32_t, 4>;
    constexpr int THREADS = FLOAT_WARPS * WARP, PIECES = FLOAT_SLICE_BYTES / sizeof(Piece) / THREADS;
    constexpr int COLUMN_BYTES = PANEL_ROWS * F::BYTES, SLICE = FLOAT_SLICE_BYTES / COLUMN_BYTES;
    __shared__ Piece slice[PIECES * THREADS];
    __shared__ float inputs[FLOAT_WARPS][SLICE];
    const Panel panel(job, blockIdx.y);
    const int token = blockIdx.x * FLOAT_WARPS + warp_id();
    const int last_piece = panel.columns * (COLUMN_BYTES / (int)sizeof(Piece)) - 1;
    const float *x = (const float *)panel.form + (size_t)least(token, job.rows - 1) * panel.columns;

    Piece next_weights[PIECES];
    float next_inputs[SLICE / WARP], total = 0;
    const auto fetch = [&](int column) {
        const int piece = column / SLICE * PIECES * THREADS + thread_id();
        UNROLL for (int i = 0; i < PIECES; i++) {
            next_weights[i] = ((const Piece *)panel.weights)[least(piece + i * THREADS, last_piece)];
        }
        UNROLL for (int i = 0; i < SLICE / WARP; i++) {
            next_inputs[i] = x[least(column + i * WARP + lane_id(), panel.columns - 1)];
        }
    };
    fetch(0);
    for (int column = 0; column < panel.columns; column += SLICE) {
        UNROLL for (int i = 0; i < PIECES; i++) slice[i * THREADS + thread_id()] = next_weights[i];
        UNROLL for (int i = 0; i < SLICE / WARP; i++) inputs[warp_id()][i * WARP + lane_id()] = next_inputs[i];
        __syncthreads();
        if (column + SLICE < panel.columns) fetch(column + SLICE);
        const int count = token < job.rows ? least(SLICE, panel.columns - column) : 0;
#pragma unroll 16
        for (int i = 0; i < count; i++)
            total = fmaf(inputs[warp_id()][i], F::weight((const uint8_t *)slice, lane_id(), i), total);
        __syncthreads();
    }
    if (token < job.rows) write_sum(job, token, blockIdx.y * PANEL_ROWS + lane_id(), total);
}

// Blocks that read the same weights are neighbours in the grid, so that L2 serves all but the first.
template <class C> void launch_integers(bq_gpu_stream *stream, const bq_gpu_product *job) {
    if (job->rows > FEW_TOKENS) {
        const dim3 blocks(ceil_div(job->rows, MANY_TILES * MMA_TOKENS), ceil_div(job->panel_count, MANY_WARPS));
        return launch(stream, multiply_many<C>, blocks, MANY_WARPS * WARP, job);
    }
    const int warps = most(job->rows, least(FEW_WARPS, job->matrices[0].columns / C::GROUP));
    launch(stream, job->rows == 1 ? multiply_few<C, 1> : multiply_few<C, FEW_TOKENS>, job->panel_count, warps * WARP,
           job);
}

template <bq_gpu_layout LAYOUT> void launch_floats(bq_gpu_stream *stream, const bq_gpu_product *job) {
    const dim3 blocks(ceil_div(job->rows, FLOAT_WARPS), job->panel_count);
    launch(stream, multiply_floats<Floats<LAYOUT>>, blocks, FLOAT_WARPS * WARP, job);
}

void multiply(bq_gpu_stream *stream, const bq_gpu_product *job) {
    switch (job->matrices[0].layout) {
    case BQ_GPU_F32: return launch_floats<BQ_GPU_F32>(stream, job);
    case BQ_GPU_F16: return launch_floats<BQ_GPU_F16>(stream, job);
    case BQ_GPU_BF16: return launch_floats<BQ_GPU_BF16>(stream, job);
    case BQ_GPU_2_BITS_128: return launch_integers<Ternary128>(stream, job);
    case BQ_GPU_2_BITS_64: return launch_integers<Ternary64>(stream, job);
    case BQ_GPU_BYTES: return launch_integers<Bytes>(stream, job);
    }
}

} // namespace
