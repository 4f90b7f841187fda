// Matrix products. Integer sums are exact, so tensor cores may take them in any order. Each output's groups are then
// added by one thread in ascending order, as model/panels/layout.h defines.
#pragma once

#include "fragments.cuh"
#include "inputs.cuh"
#include "rounds.cuh"

namespace {

// The warps of a block share a panel, so that even one token makes many blocks. They take a round's groups in turn, and
// then a warp adds up the products of each token.
template <class C> __device__ void multiply_shared_panel(const Task &task) {
    constexpr int TURNS = MMA_TOKENS / LEAST_WARPS;
    const int tokens = task.tokens(), g = lane_id() / 4, t = lane_id() % 4;
    uint8_t *products = shared_room() + 2 * task.share.stage_bytes;
    const auto products_of = [&](int group, int token) { return products + (group * tokens + token) * PRODUCTS_BYTES; };
    const auto own_token = [](int turn) { return warp_id() + turn * warp_count(); };

    const Rounds<C::GROUP, false> rounds(task);
    float earlier[TURNS], totals[TURNS] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        earlier[turn] = task.job.output.adds && own_token(turn) < tokens ? *task.out(own_token(turn), lane_id()) : 0;
    }
    rounds.each([&](Stage stage, int columns) {
        const int groups = columns / C::GROUP;
        const Panel panel = {stage.weights(0), Panel::SHUFFLED};
        const uint8_t *codes = stage.inputs(least(g, tokens - 1));
        for (int group = warp_id(); group < groups; group += warp_count()) {
            const GroupProducts found(Fragment<C>(task.matrix, panel, group), codes + group * C::GROUP,
                                      stage.headers(group) + (2 * t < tokens ? 2 * t : 0));
            UNROLL for (int i = 0; i < 2; i++) {
                if (2 * t + i < tokens) ((Pack<float, 4> *)products_of(group, 2 * t + i))[g] = found.of[i];
            }
        }
        __syncthreads();
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int token = own_token(turn);
            if (token >= tokens) break;
#pragma unroll 8
            for (int group = 0; group < groups; group++)
                totals[turn] = fmaf(((const float *)products_of(group, token))[lane_id()],
                                    stage.headers(group)[token].scale, totals[turn]);
        }
    });
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if (own_token(turn) < tokens) *task.out(own_token(turn), lane_id()) = task.result(earlier[turn], totals[turn]);
    }
}

// A warp has a whole panel, and its totals stay in registers. That is less work, but takes a large batch to fill a
// card. Past the last token or panel it multiplies whatever shared memory holds, and drops the results.
template <class C> __device__ void multiply_whole_panel(const Task &task) {
    constexpr int TILES = WHOLE_TOKENS / MMA_TOKENS;
    const int own = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    Pack<float, 4> totals[TILES][2] = {};
    Rounds<C::GROUP, true>(task).each([&](Stage stage, int columns) {
        const Panel panel = {stage.weights(own), Panel::SHUFFLED};
#pragma unroll 1
        for (int group = 0; group < columns / C::GROUP; group++) {
            const Fragment<C> weights(task.matrix, panel, group);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                const int token = tile * MMA_TOKENS;
                const GroupProducts found(weights, stage.inputs(token + g) + group * C::GROUP,
                                          stage.headers(group) + token + 2 * t);
                UNROLL for (int i = 0; i < 8; i++) {
                    float &total = totals[tile][i / 4].at[i % 4];
                    total = fmaf(found.of[i / 4].at[i % 4], found.headers.at[i / 4].scale, total);
                }
            }
        }
    });
    UNROLL for (int i = 0; i < 2 * TILES; i++) {
        const int token = i / 2 * MMA_TOKENS + 2 * t + i % 2;
        if (own >= task.panels() || token >= task.tokens()) break;
        auto *out = (Pack<float, 4> *)task.out(token, own * PANEL_ROWS + 4 * g);
        Pack<float, 4> values = task.job.output.adds ? *out : Pack<float, 4>{};
        UNROLL for (int row = 0; row < 4; row++) {
            values.at[row] = task.result(values.at[row], totals[i / 2][i % 2].at[row]);
        }
        *out = values;
    }
}

// Float weights have one chain of FMAs per output, and a warp takes a token. Long stretches without a branch let the
// loads run ahead of the chain.
template <class F> __device__ void multiply_floats(const Task &task) {
    const bool has_work = warp_id() < task.tokens();
    float total = 0;
    Rounds<0, false>(task).each([&](Stage stage, int columns) {
        if (!has_work) return;
        const uint8_t *weights = stage.weights(0) + lane_id() * F::BYTES;
        const auto *inputs = (const Pack<float, 4> *)stage.inputs(warp_id());
        const auto add_four = [&] {
            const Pack<float, 4> x = *inputs++;
            UNROLL for (int i = 0; i < 4; i++) total = fmaf(x.at[i], F::weight({weights}, 0, i), total);
            weights += 4 * PANEL_ROWS * F::BYTES;
        };
#pragma unroll 1
        for (; columns >= BQ_LARGEST_GROUP; columns -= BQ_LARGEST_GROUP) {
            UNROLL for (int i = 0; i < BQ_LARGEST_GROUP; i += 4) add_four();
        }
#pragma unroll 1
        for (; columns; columns -= 4) add_four();
    });
    if (!has_work) return;
    float *out = task.out(warp_id(), lane_id());
    *out = task.result(task.job.output.adds ? *out : 0, total);
}

// All matrices of an input, of any types.
template <bool WHOLE>
__global__ void __launch_bounds__(WARP *(WHOLE ? WHOLE_PANELS : MOST_WARPS), WHOLE ? WHOLE_BLOCKS : 2)
    multiply_panels(JOB(ProductPlan)) {
    const Task task = find_task(job);
    with_layout(task.matrix.layout, [&]<class Reader>(Reader) {
        if constexpr (requires { Reader::BYTES; })
            multiply_floats<Reader>(task);
        else if constexpr (WHOLE)
            multiply_whole_panel<Reader>(task);
        else
            multiply_shared_panel<Reader>(task);
    });
}

void multiply(bq_gpu_stream *stream, const bq_gpu_product *job) {
    const ProductLaunch product = plan_product(*stream, *job);
    prepare(stream, job);
    launch(stream, product.whole ? multiply_panels<true> : multiply_panels<false>, product.blocks, product.warps * WARP,
           &product.plan, product.shared_bytes);
}

} // namespace
