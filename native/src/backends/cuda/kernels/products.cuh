// Matrix products. Integer sums are exact, so tensor cores may take them in any order. Each output's groups are then
// added by one thread in ascending order, as model/panels/layout.h defines.
#pragma once

#include "inputs.cuh"
#include "phases.cuh"

namespace {

constexpr int PRODUCT_WARPS = 8, PRODUCT_THREADS = PRODUCT_WARPS * WARP, MMA_TOKENS = 8;
constexpr int SHARED_TILES = 2, SHARED_TOKENS = SHARED_TILES * MMA_TOKENS, ROUND_GROUPS = 2 * PRODUCT_WARPS;
constexpr int WHOLE_TILES = 4, WHOLE_TOKENS = WHOLE_TILES * MMA_TOKENS;
constexpr int FLOAT_SLICE_BYTES = 16 << 10;
static_assert(PRODUCT_WARPS == MMA_TOKENS, "a warp adds up one token of each tile");

using Piece = Pack<uint32_t, 4>;

// A block's shared memory, for one thing at a time.
union Room {
    Stretch stretch;
    struct {
        Pack<float, 4> products[ROUND_GROUPS][SHARED_TOKENS][PANEL_ROWS / 4 + 1]; // padded, to spread over the banks
        float input_scales[ROUND_GROUPS][SHARED_TOKENS];
    } round;
    struct {
        Piece weights[FLOAT_SLICE_BYTES / sizeof(Piece)];
        float inputs[PRODUCT_WARPS][FLOAT_SLICE_BYTES / PANEL_ROWS / 2];
    } slice;
};

// How many tokens and panels a block takes.
struct Share {
    int tokens, panels;

    __host__ __device__ Share(const bq_gpu_matrix &matrix, bool whole_panels) {
        const bool floats = matrix.layout <= BQ_GPU_BF16;
        tokens = floats ? PRODUCT_WARPS : whole_panels ? WHOLE_TOKENS : SHARED_TOKENS;
        panels = !floats && whole_panels ? PRODUCT_WARPS : 1;
    }

    __host__ __device__ int blocks(const bq_gpu_matrix &matrix, int rows) const {
        return ceil_div(rows, tokens) * ceil_div(matrix.panel_count, panels);
    }
};

// One panel, times the tokens from `first_token` on.
struct Task {
    const bq_gpu_product &job;
    const bq_gpu_matrix &matrix;
    int panel, first_token;

    __device__ int tokens() const { return job.input.count - first_token; }
    __device__ const uint8_t *weights() const { return matrix.panels + panel * matrix.panel_bytes; }

    // A place in a token's row of an array. A last tile reads on past the last token, and drops those results.
    template <class T> __device__ const T *at(const void *rows, int length, int token, int index) const {
        return (const T *)rows + (size_t)first_token * length + (unsigned)(token * length + index);
    }

    __device__ void write(int token, int row, float sum) const {
        if (token >= tokens()) return;
        float *out = row_of(job.output.rows, first_token + token) + matrix.out_column + panel * PANEL_ROWS + row;
        *out = job.output.adds ? *out + sum * job.output.scale : sum * job.output.scale;
    }
};

// The last matrix gets the first blocks, since DeltaNet's small ones are floats and have the longest chains of sums.
// Blocks that read the same weights are neighbours, so that L2 serves all but the first.
__device__ Task find_task(const bq_gpu_product &job, bool whole_panels) {
    for (int m = job.matrix_count - 1, block = blockIdx.x;; m--) {
        const Share share(job.matrices[m], whole_panels);
        const int blocks = share.blocks(job.matrices[m], job.input.count),
                  tiles = ceil_div(job.input.count, share.tokens);
        if (block < blocks)
            return {job, job.matrices[m], block / tiles * share.panels + warp_id() % share.panels,
                    block % tiles * share.tokens};
        block -= blocks;
    }
}

// A lane's share of one group for the tensor cores: a quarter of the columns of four neighbouring rows.
template <class C> struct Fragment {
    static constexpr int LINES = C::LINES / 4, QUADS = C::GROUP / 16;
    Piece lines[LINES];
    Pack<uint16_t, 4> scales;

    // Past the last group, that one again.
    __device__ Fragment(const Task &task, int group) {
        const uint8_t *block = task.weights() + (size_t)least(group, task.job.columns / C::GROUP - 1) * C::BLOCK_BYTES;
        const int rows = lane_id() / 4 * 4, quarter = lane_id() % 4;
        scales = load<uint16_t, 4>(block + 2 * rows);
        UNROLL for (int i = 0; i < LINES; i++) {
            lines[i] = load<uint32_t, 4>(C::line(block, quarter * LINES + i) + 4 * rows);
        }
    }

    __device__ uint32_t quad(int row, int index) const {
        return C::quad(lines[index / C::QUADS_PER_LINE].at[row], index % C::QUADS_PER_LINE);
    }

    __device__ int offset(const Task &) const { return C::OFFSET; }
    __device__ float product(const Task &, int row, int dot, int) const {
        return scaled(dot, from_f16(scales.at[row]));
    }
};

template <int GROUP> struct Fragment<Blocks<GROUP>> {
    static constexpr int QUADS = GROUP / 16;
    Piece quads[QUADS];
    float scales[4], minima[4];

    __device__ Fragment(const Task &task, int group) {
        const BlockGroup own(task.matrix.blocks, task.weights(), least(group, task.job.columns / GROUP - 1), GROUP);
        const int rows = lane_id() / 4 * 4, first = lane_id() % 4 * QUADS;
        UNROLL for (int i = 0; i < QUADS; i++) {
            quads[i] = load<uint32_t, 4>(own.line(first + i) + 4 * rows);
            UNROLL for (int row = 0; row < 4; row++) quads[i].at[row] = own.codes(quads[i].at[row], first + i);
        }
        UNROLL for (int row = 0; row < 4; row++) scales[row] = own.scale(rows + row),
                                                 minima[row] = own.minimum(rows + row);
    }

    __device__ uint32_t quad(int row, int index) const { return quads[index].at[row]; }
    __device__ int offset(const Task &task) const { return task.matrix.blocks.offset; }

    __device__ float product(const Task &task, int row, int dot, int input_sum) const {
        const float plain = scaled(dot, scales[row]);
        return task.matrix.blocks.minima ? fmaf(minima[row], (float)input_sum, plain) : plain;
    }
};

// One group times eight tokens, by a warp. The instruction does not care which rows and columns stand where, so long as
// both sides agree: lane (g, t) gives it rows 4g..4g+3, in two calls, and the t-th quarter of the group's columns. Both
// are neighbours in memory, so no fragment is ever shuffled. The lane gets those rows of the tokens 2t and 2t + 1.
struct GroupProducts {
    Pack<float, 4> of[2];
    GroupHeader headers[2];

    template <class C> __device__ GroupProducts(const Task &task, const Fragment<C> &weights, int group, int token) {
        constexpr int QUADS = Fragment<C>::QUADS;
        const int groups = task.job.columns / C::GROUP, g = lane_id() / 4, t = lane_id() % 4;
        const uint8_t *codes = task.matrix.form, *after = codes + (size_t)task.job.input.count * task.job.columns;
        const auto input = load<uint32_t, QUADS>(
            task.at<int8_t>(codes, task.job.columns, token + g, group * C::GROUP + t * 4 * QUADS));
        UNROLL for (int i = 0; i < 2; i++) headers[i] = *task.at<GroupHeader>(after, groups, token + 2 * t + i, group);
        UNROLL for (int row = 0; row < 4; row += 2) {
            const int starts[2] = {headers[0].start(weights.offset(task)), headers[1].start(weights.offset(task))};
            int sums[4] = {starts[0], starts[1], starts[0], starts[1]};
            UNROLL for (int q = 0; q < QUADS; q += 2) {
                // A group of 16 fills half of the instruction's depth, and the input's other half is zeros.
                const int later = q + (QUADS > 1);
                const uint32_t a[4] = {weights.quad(row, q), weights.quad(row + 1, q), weights.quad(row, later),
                                       weights.quad(row + 1, later)};
                const uint32_t b[2] = {input.at[q], QUADS > 1 ? input.at[later] : 0};
                mma_16x8x32(sums, a, b);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                of[i % 2].at[row + i / 2] = weights.product(task, row + i / 2, sums[i], headers[i % 2].sum);
            }
        }
    }
};

// The warps of a block share a panel, so that even one token keeps the memory busy. In each round they take two groups
// each, and then every thread adds up the products of its row and tokens.
template <class C> __device__ void multiply_shared_panel(const Task &task, Room &room) {
    const int groups = task.job.columns / C::GROUP, g = lane_id() / 4, t = lane_id() % 4;
    Fragment<C> next[2] = {{task, warp_id()}, {task, warp_id() + PRODUCT_WARPS}};
    float totals[SHARED_TILES] = {};
    for (int first = 0; first < groups; first += ROUND_GROUPS) {
        const int count = least(ROUND_GROUPS, groups - first);
        UNROLL for (int turn = 0; turn < 2; turn++) {
            const int slot = warp_id() + turn * PRODUCT_WARPS;
            if (slot >= count) break;
            const Fragment<C> weights = next[turn];
            next[turn] = {task, first + slot + ROUND_GROUPS};
            UNROLL for (int token = 0; token < SHARED_TOKENS; token += MMA_TOKENS) {
                if (token >= task.tokens()) break;
                const GroupProducts found(task, weights, first + slot, token);
                UNROLL for (int i = 0; i < 2; i++) {
                    room.round.products[slot][token + 2 * t + i][g] = found.of[i];
                    if (!g) room.round.input_scales[slot][token + 2 * t + i] = found.headers[i].scale;
                }
            }
        }
        __syncthreads();
        UNROLL for (int tile = 0; tile < SHARED_TILES; tile++) {
            const int token = tile * MMA_TOKENS + warp_id();
            for (int slot = 0; token < task.tokens() && slot < count; slot++)
                totals[tile] =
                    fmaf(room.round.products[slot][token][g].at[t], room.round.input_scales[slot][token], totals[tile]);
        }
        __syncthreads();
    }
    UNROLL for (int tile = 0; tile < SHARED_TILES; tile++)
        task.write(tile * MMA_TOKENS + warp_id(), lane_id(), totals[tile]);
}

// A warp has a whole panel, and its totals stay in registers. That is less work, but takes a large batch to fill a
// card.
template <class C> __device__ void multiply_whole_panel(const Task &task) {
    if (task.panel >= task.matrix.panel_count) return;
    float totals[WHOLE_TILES][8] = {}; // [tile][token 2t or 2t + 1, then row]
    Fragment<C> next(task, 0);
    for (int group = 0; group < task.job.columns / C::GROUP; group++) {
        const Fragment<C> weights = next;
        next = {task, group + 1};
        UNROLL for (int tile = 0; tile < WHOLE_TILES; tile++) {
            if (tile * MMA_TOKENS >= task.tokens()) break;
            const GroupProducts found(task, weights, group, tile * MMA_TOKENS);
            UNROLL for (int i = 0; i < 8; i++) {
                totals[tile][i] = fmaf(found.of[i / 4].at[i % 4], found.headers[i / 4].scale, totals[tile][i]);
            }
        }
    }
    UNROLL for (int tile = 0; tile < WHOLE_TILES; tile++) {
        UNROLL for (int i = 0; i < 8; i++) {
            task.write(tile * MMA_TOKENS + lane_id() % 4 * 2 + i / 4, lane_id() / 4 * 4 + i % 4, totals[tile][i]);
        }
    }
}

// Float weights have one chain of FMAs per output. A warp per token; all threads fetch the next slice into registers
// while the chains run over this one.
template <class F> __device__ void multiply_floats(const Task &task, Room &room) {
    constexpr int PIECES = FLOAT_SLICE_BYTES / sizeof(Piece) / PRODUCT_THREADS;
    constexpr int COLUMN_BYTES = PANEL_ROWS * F::BYTES, SLICE = FLOAT_SLICE_BYTES / COLUMN_BYTES;
    const int columns = task.job.columns, last_piece = columns * (COLUMN_BYTES / (int)sizeof(Piece)) - 1;
    const float *x = task.at<float>(task.matrix.form, columns, least(warp_id(), task.tokens() - 1), 0);
    float *inputs = room.slice.inputs[warp_id()];

    Piece next_weights[PIECES];
    float next_inputs[SLICE / WARP], total = 0;
    const auto fetch = [&](int column) {
        const int piece = column / SLICE * PIECES * PRODUCT_THREADS + thread_id();
        UNROLL for (int i = 0; i < PIECES; i++) {
            next_weights[i] = ((const Piece *)task.weights())[least(piece + i * PRODUCT_THREADS, last_piece)];
        }
        UNROLL for (int i = 0; i < SLICE / WARP; i++) next_inputs[i] =
            x[least(column + i * WARP + lane_id(), columns - 1)];
    };
    fetch(0);
    for (int column = 0; column < columns; column += SLICE) {
        UNROLL for (int i = 0; i < PIECES; i++) room.slice.weights[i * PRODUCT_THREADS + thread_id()] = next_weights[i];
        UNROLL for (int i = 0; i < SLICE / WARP; i++) inputs[i * WARP + lane_id()] = next_inputs[i];
        __syncthreads();
        if (column + SLICE < columns) fetch(column + SLICE);
        const int count = warp_id() < task.tokens() ? least(SLICE, columns - column) : 0;
#pragma unroll 16
        for (int i = 0; i < count; i++)
            total = fmaf(inputs[i], F::weight((const uint8_t *)room.slice.weights, lane_id(), i), total);
        __syncthreads();
    }
    task.write(warp_id(), lane_id(), total);
}

// A large batch's input has a launch of its own, in which a card runs more blocks at a time than in a product's.
__host__ __device__ bool prepares_apart(const bq_gpu_product &job) { return job.input.count > 64; }

__global__ void __launch_bounds__(PRODUCT_THREADS) prepare_inputs(JOB(bq_gpu_product)) {
    __shared__ Stretch stretch;
    prepare_input(job, blockIdx.x, stretch);
}

// The input and all its matrices. A block's first weights are on their way while the input is being prepared.
template <bool WHOLE_PANELS>
__global__ void __launch_bounds__(PRODUCT_THREADS, 2) multiply_panels(JOB(bq_gpu_product)) {
    __shared__ Room room;
    if (!prepares_apart(job)) {
        const Task task = find_task(job, WHOLE_PANELS);
        const size_t at = (WHOLE_PANELS ? lane_id() : thread_id()) * BQ_QUAD_BYTES;
        if (task.panel < task.matrix.panel_count && at < task.matrix.panel_bytes) prefetch(task.weights() + at);
        share_out(job.phase, input_items(job), [&](int item) { prepare_input(job, item, room.stretch); });
    }
    const Task task = find_task(job, WHOLE_PANELS);
    with_layout(task.matrix.layout, [&]<class Reader>(Reader) {
        if constexpr (requires { Reader::BYTES; })
            multiply_floats<Reader>(task, room);
        else if constexpr (WHOLE_PANELS)
            multiply_whole_panel<Reader>(task);
        else
            multiply_shared_panel<Reader>(task, room);
    });
}

int count_blocks(const bq_gpu_product &job, bool whole_panels) {
    int blocks = 0;
    for (int m = 0; m < job.matrix_count; m++)
        blocks += Share(job.matrices[m], whole_panels).blocks(job.matrices[m], job.input.count);
    return blocks;
}

// Warps take whole panels only where that still gives each processor a block. So no batch is left with an idle card.
void multiply(bq_gpu_stream *stream, const bq_gpu_product *job) {
    const bool whole = job->input.count > SHARED_TOKENS && count_blocks(*job, true) >= stream->processors;
    if (prepares_apart(*job)) launch(stream, prepare_inputs, input_items(*job), PRODUCT_THREADS, job);
    launch(stream, whole ? multiply_panels<true> : multiply_panels<false>, count_blocks(*job, whole), PRODUCT_THREADS,
           job);
}

} // namespace
