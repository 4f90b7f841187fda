// Brings a block's weights and inputs through shared memory, one round arriving while the other is multiplied.
//
// The first two rounds of weights set out before the earlier launches have ended. So the card's memory stays busy
// through the norms and mixers between two products, which in a step of few rows leave most of the card idle.
#pragma once

#include "product_plan.cuh"

namespace {

// A block's panels of one matrix, times the tokens from `first_token` on.
struct Task {
    const bq_gpu_product &job;
    const bq_gpu_matrix &matrix;
    const Share &share;
    int first_panel, first_token;

    __device__ int panels() const { return least(share.panels, matrix.panel_count - first_panel); }
    __device__ int tokens() const { return least(share.tokens, job.input.count - first_token); }
    __device__ const uint8_t *weights() const { return matrix.panels + first_panel * matrix.panel_bytes; }

    __device__ float *out(int token, int row) const {
        return row_of(job.output.rows, first_token + token) + matrix.out_column + first_panel * PANEL_ROWS + row;
    }

    __device__ float result(float earlier, float sum) const {
        return job.output.adds ? earlier + sum * job.output.scale : sum * job.output.scale;
    }
};

// The last matrix gets the first blocks, since DeltaNet's small ones are floats and have the longest chains of sums.
// Blocks that read the same weights are neighbours, so that L2 serves all but the first.
__device__ Task find_task(const ProductPlan &plan) {
    int m = plan.product.matrix_count - 1, block = blockIdx.x;
    while (block >= plan.shares[m].blocks) block -= plan.shares[m--].blocks;
    const Share &share = plan.shares[m];
    return {plan.product, plan.product.matrices[m], share, block / share.token_blocks * share.panels,
            block % share.token_blocks * share.tokens};
}

struct Stage {
    const Share &share;
    uint8_t *bytes;

    __device__ uint8_t *weights(int panel) const { return bytes + panel * share.panel_pitch; }
    __device__ uint8_t *inputs(int token) const { return weights(share.panels) + token * share.input_pitch; }

    __device__ GroupHeader *headers(int group) const {
        return (GroupHeader *)(bytes + share.headers_at) + group * header_rows(share.tokens);
    }
};

// Calls copy(row, byte) for each piece of some rows, with ROW_THREADS threads to a row or, for 0, all.
template <int ROW_THREADS, class Copy> __device__ void each_piece(int rows, int row_bytes, Copy copy) {
    const unsigned across = ROW_THREADS ? ROW_THREADS : thread_count();
    const int first = (ROW_THREADS ? threadIdx.x % across : threadIdx.x) * PIECE;
    const int down = ROW_THREADS ? blockDim.x / across : 1;
#pragma unroll 1
    for (int row = ROW_THREADS ? threadIdx.x / across : 0; row < rows; row += down) {
#pragma unroll 1
        for (int at = first; at < row_bytes; at += across * PIECE) copy(row, at);
    }
}

// GROUP is 0 for floats. The whole block makes this, and has then waited for the earlier launches.
template <int GROUP, bool WHOLE> struct Rounds {
    static constexpr int SHUFFLE = GROUP ? Panel::SHUFFLED : 0, INPUT_BYTES = GROUP ? 1 : sizeof(float);
    const Task &task;

    __device__ explicit Rounds(const Task &task) : task(task) {
        let_next_launch_start();
#pragma unroll 1
        for (int round = 0; round < 2; round++) fetch_weights(round);
        prefetch_weights(2, 2);
        wait_for_earlier_launches();
#pragma unroll 1
        for (int round = 0; round < 2; round++) fetch_inputs(round);
    }

    // Calls work(stage, columns) for each round, between barriers.
    template <class Work> __device__ void each(Work work) const {
        for (int round = 0;; round++) {
            wait_for_copies<1>();
            __syncthreads();
            work(stage(round), columns(round));
            if (columns(round + 1) <= 0) return;
            __syncthreads();
            fetch_weights(round + 2);
            fetch_inputs(round + 2);
            prefetch_weights(round + 4, 1);
        }
    }

  private:
    __device__ Stage stage(int round) const {
        return {task.share, shared_room() + (round & 1) * task.share.stage_bytes};
    }

    __device__ int columns(int round) const {
        return least(task.share.columns, task.job.columns - round * task.share.columns);
    }

    __device__ void fetch_weights(int round) const {
        const int first = round * task.share.panel_bytes;
        const int bytes = least(task.share.panel_bytes, (int)task.matrix.panel_bytes - first);
        const Stage to = stage(round);
        each_piece<WHOLE ? WARP : 0>(WHOLE ? task.panels() : 1, bytes, [&](int panel, int at) {
            begin_copy(to.weights(panel) + Panel::place(at, SHUFFLE),
                       task.weights() + panel * task.matrix.panel_bytes + first + at);
        });
    }

    // To L2, where few blocks run and their two rounds would not keep the memory busy.
    __device__ void prefetch_weights(int round, int count) const {
        if (WHOLE || task.first_token) return;
        const int first = round * task.share.panel_bytes;
        prefetch_all(task.weights() + first,
                     least(count * task.share.panel_bytes, (int)task.matrix.panel_bytes - first));
    }

    __device__ void fetch_inputs(int round) const {
        const size_t pitch = (size_t)task.job.columns * INPUT_BYTES, rows = task.job.input.count;
        const int first = round * task.share.columns;
        const uint8_t *inputs = task.matrix.form + task.first_token * pitch + first * INPUT_BYTES;
        const Stage to = stage(round);
        each_piece<WHOLE ? 16 : 0>(task.tokens(), columns(round) * INPUT_BYTES, [&](int token, int at) {
            begin_copy(to.inputs(token) + at, inputs + token * pitch + at);
        });
        if constexpr (GROUP > 0) {
            const GroupHeader *headers = (const GroupHeader *)(task.matrix.form + rows * pitch) + task.first_token;
            const int bytes = task.tokens() * (int)sizeof(GroupHeader);
            each_piece<WHOLE ? 16 : 4>(columns(round) / GROUP, bytes, [&](int group, int at) {
                begin_copy((uint8_t *)to.headers(group) + at,
                           (const uint8_t *)(headers + (first / GROUP + group) * header_rows((int)rows)) + at);
            });
        }
        close_copies();
    }
};

} // namespace
