// Reading the panels of model/panels/layout.h, where a line holds one word of each of 32 rows.
#pragma once

#include "common.cuh"

namespace {

// A panel, or its copy in shared memory. There a line's quarters change places by the line's number, so that the same
// rows of four lines lie in different banks.
struct Panel {
    static constexpr int SHUFFLED = 0x60;
    const uint8_t *bytes;
    int shuffle = 0;

    __device__ static int place(int offset, int shuffle) { return offset ^ (offset >> 2 & shuffle); }

    template <class T> __device__ T at(int offset, int index = 0) const {
        return *(const T *)(bytes + place(offset + index * (int)sizeof(T), shuffle));
    }
};

template <int BITS_, int GROUP_> struct Codes {
    static constexpr int BITS = BITS_, GROUP = GROUP_, LINES = GROUP * BITS / 32, QUADS_PER_LINE = 8 / BITS;
    static constexpr int BLOCK_BYTES = BQ_PANEL_SCALE_BYTES + LINES * BQ_QUAD_BYTES;
    static constexpr int OFFSET = BITS == 2 ? 1 : BQ_Q8_OFFSET, FACTOR = 1 << (8 - BITS);

    __device__ static int line(int group, int index) {
        return group * BLOCK_BYTES + BQ_PANEL_SCALE_BYTES + index * BQ_QUAD_BYTES;
    }

    // Four bytes, each a code times FACTOR. A shift to the left can run on the multipliers, beside the mask.
    __device__ static uint32_t quad(uint32_t word, int index) {
        return BITS == 8 ? word : word << (6 - 2 * index) & 0xC0C0C0C0;
    }

    __device__ static float scale(Panel panel, int group, int row) {
        return from_f16(panel.at<uint16_t>(group * BLOCK_BYTES, row));
    }

    __device__ static float weight(Panel panel, int row, int column) {
        const int group = column / GROUP, index = column % GROUP / 4;
        const uint32_t word = panel.at<uint32_t>(line(group, index / QUADS_PER_LINE), row);
        const int code = (uint8_t)(quad(word, index % QUADS_PER_LINE) >> 8 * (column % 4)) / FACTOR;
        return (float)(code - OFFSET) * scale(panel, group, row);
    }
};

using Bytes = Codes<8, BQ_Q8_GROUP>;

template <int GROUP_> struct Blocks {
    static constexpr bool BLOCKS = true;
    static constexpr int GROUP = GROUP_;
};

// One group of a panel whose layout is `Blocks`. Its scales and minima are those of bq_group_scale() and its like.
struct BlockGroup {
    const bq_gpu_blocks &shape;
    Panel panel;
    int block;
    int index, first_quad; // in the block

    __device__ BlockGroup(const bq_gpu_blocks &blocks, Panel panel, int group, int columns)
        : shape(blocks), panel(panel), block((group >> blocks.group_bits) * blocks.bytes),
          index(group & ((1 << blocks.group_bits) - 1)), first_quad(index * columns / 4) {}

    __device__ int factor(int at, int row) const { return panel.at<int8_t>(block + at, index * PANEL_ROWS + row); }

    __device__ float scale(int row) const {
        const int own = shape.group_bits ? factor(shape.scale_factors_at, row) : 1;
        return from_f16(panel.at<uint16_t>(block, row)) * (float)(shape.shares_factors ? own & 15 : own);
    }

    __device__ float minimum(int row) const {
        if (!shape.minima) return 0;
        const int own = shape.group_bits ? factor(shape.minimum_factors_at, row) : 1;
        return from_f16(panel.at<uint16_t>(block, PANEL_ROWS + row)) *
               (float)(shape.shares_factors ? (own + 128) / 16 : own);
    }

    __device__ int line(int quad) const {
        return block + shape.codes_at + ((first_quad + quad) >> shape.nibbles) * BQ_QUAD_BYTES;
    }

    // From a row's word in that line: four bytes, each a code.
    __device__ uint32_t codes(uint32_t word, int quad) const {
        return shape.nibbles ? word >> 4 * (quad & 1) & 0x0F0F0F0F : word;
    }

    __device__ float weight(int row, int column) const {
        const uint32_t quad = codes(panel.at<uint32_t>(line(column / 4), row), column / 4);
        const float scaled = (float)((uint8_t)(quad >> 8 * (column % 4)) - shape.offset) * scale(row);
        return shape.minima ? scaled + minimum(row) : scaled;
    }
};

template <bq_gpu_layout LAYOUT> struct Floats {
    static constexpr int BYTES = LAYOUT == BQ_GPU_F32 ? 4 : 2;

    __device__ static float weight(Panel panel, int row, int column) {
        if (LAYOUT == BQ_GPU_F32) return panel.at<float>(0, column * PANEL_ROWS + row);
        const uint16_t half = panel.at<uint16_t>(0, column * PANEL_ROWS + row);
        return LAYOUT == BQ_GPU_F16 ? from_f16(half) : __uint_as_float((uint32_t)half << 16);
    }
};

// Calls `use` with a value of the type that reads the layout.
template <class Use> __device__ auto with_layout(bq_gpu_layout layout, Use use) {
    switch (layout) {
    case BQ_GPU_F32: return use(Floats<BQ_GPU_F32>());
    case BQ_GPU_F16: return use(Floats<BQ_GPU_F16>());
    case BQ_GPU_BF16: return use(Floats<BQ_GPU_BF16>());
    case BQ_GPU_2_BITS_128: return use(Codes<2, 128>());
    case BQ_GPU_2_BITS_64: return use(Codes<2, 64>());
    case BQ_GPU_BLOCKS_32: return use(Blocks<32>());
    case BQ_GPU_BLOCKS_16: return use(Blocks<16>());
    default: return use(Bytes());
    }
}

// Follows a quantised input's codes.
struct alignas(8) GroupHeader {
    float scale;
    int sum;

    // A dot product with codes of this offset that begins here ends as the bits of BQ_ROUNDER + n.
    __device__ int start(int offset) const { return BQ_ROUNDER_BITS - offset * sum; }
};

// Headers move in pairs.
__host__ __device__ int header_rows(int rows) { return round_up(rows, 2); }

// n * scale, rounded once and with no conversion: BQ_ROUNDER times an f16, and times a byte, is exact.
__device__ float scaled(int sum, float scale) { return fmaf(__uint_as_float(sum), scale, -BQ_ROUNDER * scale); }

} // namespace
