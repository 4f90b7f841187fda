// One group of a staged panel times eight tokens, on a warp's tensor cores.
//
// The instruction does not care which rows and columns stand where, so long as both sides agree. Lane (g, t) gives it
// rows 4g..4g+3, in two calls, and of every four runs of columns the t-th. A run is what a line holds of a row, or else
// a quad, so no fragment is ever shuffled. The lane gets those rows of the tokens 2t and 2t + 1.
#pragma once

#include "weights.cuh"

namespace {

template <class C> struct Fragment {
    static constexpr int QUADS = C::GROUP / 16, RUN_QUADS = C::QUADS_PER_LINE;
    Piece quads[QUADS];
    float scales[4];

    __device__ Fragment(const bq_gpu_matrix &, Panel panel, int group) {
        const int g = lane_id() / 4, t = lane_id() % 4;
        const auto halves = panel.at<Pack<uint16_t, 4>>(group * C::BLOCK_BYTES, g);
        UNROLL for (int row = 0; row < 4; row++) scales[row] = from_f16(halves.at[row]) * (1.0f / C::FACTOR);
        UNROLL for (int run = 0; run < QUADS / RUN_QUADS; run++) {
            const Piece words = panel.at<Piece>(C::line(group, 4 * run + t), g);
            UNROLL for (int i = 0; i < 4 * RUN_QUADS; i++) {
                quads[run * RUN_QUADS + i / 4].at[i % 4] = C::quad(words.at[i % 4], i / 4);
            }
        }
    }

    __device__ int offset() const { return C::OFFSET * C::FACTOR; }
    __device__ float product(int row, int dot, int) const { return scaled(dot, scales[row]); }
};

template <int GROUP> struct Fragment<Blocks<GROUP>> {
    static constexpr int QUADS = GROUP / 16, RUN_QUADS = 1;
    const bq_gpu_blocks &shape;
    Piece quads[QUADS];
    float scales[4], minima[4];

    __device__ Fragment(const bq_gpu_matrix &matrix, Panel panel, int group) : shape(matrix.blocks) {
        const BlockGroup own(shape, panel, group, GROUP);
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int i = 0; i < QUADS; i++) {
            quads[i] = panel.at<Piece>(own.line(4 * i + t), g);
            UNROLL for (int row = 0; row < 4; row++) quads[i].at[row] = own.codes(quads[i].at[row], t);
        }
        UNROLL for (int row = 0; row < 4; row++) {
            scales[row] = own.scale(4 * g + row), minima[row] = own.minimum(4 * g + row);
        }
    }

    __device__ int offset() const { return shape.offset; }

    __device__ float product(int row, int dot, int input_sum) const {
        const float plain = scaled(dot, scales[row]);
        return shape.minima ? fmaf(minima[row], (float)input_sum, plain) : plain;
    }
};

struct GroupProducts {
    Pack<float, 4> of[2];
    Pack<GroupHeader, 2> headers;

    // A lane brings the group's codes of the token g, and the headers of its own two tokens.
    template <class C>
    __device__ GroupProducts(const Fragment<C> &weights, const uint8_t *codes, const GroupHeader *pair)
        : headers(load<GroupHeader, 2>(pair)) {
        constexpr int QUADS = Fragment<C>::QUADS, RUN_QUADS = Fragment<C>::RUN_QUADS;
        uint32_t input[QUADS];
        UNROLL for (int run = 0; run < QUADS / RUN_QUADS; run++) {
            const auto quads = load<uint32_t, RUN_QUADS>(codes + (4 * run + lane_id() % 4) * 4 * RUN_QUADS);
            UNROLL for (int i = 0; i < RUN_QUADS; i++) input[run * RUN_QUADS + i] = quads.at[i];
        }
        const int starts[2] = {headers.at[0].start(weights.offset()), headers.at[1].start(weights.offset())};
        UNROLL for (int row = 0; row < 4; row += 2) {
            int sums[4] = {starts[0], starts[1], starts[0], starts[1]};
            UNROLL for (int q = 0; q < QUADS; q += 2) {
                // A group of 16 fills half of the instruction's depth, and the input's other half is zeros.
                const int later = q + (QUADS > 1);
                const uint32_t a[4] = {weights.quads[q].at[row], weights.quads[q].at[row + 1],
                                       weights.quads[later].at[row], weights.quads[later].at[row + 1]};
                const uint32_t b[2] = {input[q], QUADS > 1 ? input[later] : 0};
                mma_16x8x32(sums, a, b);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                of[i % 2].at[row + i / 2] = weights.product(row + i / 2, sums[i], headers.at[i % 2].sum);
            }
        }
    }
};

} // namespace
