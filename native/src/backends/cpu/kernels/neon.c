// The kernels for Arm's NEON with the dot instruction. The integer product keeps 16 rows by up to 4 tokens in 16
// registers. A token's chunk of activations fills one more, and sdot picks the quad from it.
//
// sdot takes signed bytes. Narrow codes are such already; whole bytes lose their offset first.
#include "backends/cpu/kernels/neon_vector.h"

enum { BLOCK_VECS = 1, SUMS_ARE_32_BITS = true };

BQ_INLINE int block_tokens(bq_packing packing BQ_UNUSED) { return 4; }

BQ_INLINE words dot_begin(int32_t start, bq_packing range) {
    return (words)vdupq_n_s32(range == BQ_BYTES ? BQ_ROUNDER_BITS : start);
}

BQ_INLINE words dot_end(words sums, int32_t start BQ_UNUSED, bq_packing range BQ_UNUSED) { return sums; }

BQ_INLINE words dot_add(words sums, words codes, const uint8_t *chunk, int quad, bq_packing range) {
    int8x16_t weights = (int8x16_t)(range == BQ_BYTES ? codes ^ 0x80808080 : codes);
    int8x16_t inputs = vld1q_s8((const int8_t *)chunk);
    switch (quad) {
    case 0: return (words)vdotq_laneq_s32((int32x4_t)sums, weights, inputs, 0);
    case 1: return (words)vdotq_laneq_s32((int32x4_t)sums, weights, inputs, 1);
    case 2: return (words)vdotq_laneq_s32((int32x4_t)sums, weights, inputs, 2);
    default: return (words)vdotq_laneq_s32((int32x4_t)sums, weights, inputs, 3);
    }
}

#include "backends/cpu/kernels/generic/float_tile.h"
#include "backends/cpu/kernels/generic/int_tile.h"
#include "backends/cpu/kernels/generic/table.h"
#include "backends/cpu/kernels/neon_long_tile.h"

const bq_kernel_table bq_kernels_neon = {.name = "neon", GENERIC_KERNELS, .float_tile = float_tile};
const bq_kernel_table bq_kernels_neon_i8mm = {.name = "neon-i8mm",
                                              GENERIC_KERNELS,
                                              .float_tile = float_tile,
                                              .quantize_long = quantize_long,
                                              .long_tile = long_tile,
                                              .longest_group = BQ_LARGEST_GROUP};
