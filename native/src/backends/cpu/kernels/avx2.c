// The kernels for AVX2 with FMA and F16C. The integer product keeps 16 rows by up to 6 tokens in 12 registers.
//
// There is no dot instruction, and vpmaddubsw saturates, so the work depends on how large the codes are:
//   - small codes add up a whole group in 16 bits;
//   - medium codes are widened to 32 bits at each step;
//   - whole bytes also lose their offset, and give their signs to the activations.
#include "backends/cpu/kernels/avx2_vector.h"

enum { BLOCK_VECS = 1, SUMS_ARE_32_BITS = false };

BQ_INLINE int block_tokens(bq_packing packing) { return bq_unpacked(packing) == BQ_SMALL_BYTES ? 6 : 4; }

BQ_INLINE __m256i add_pairs(__m256i halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

BQ_INLINE words dot_begin(int32_t start, bq_packing range) {
    return (words)_mm256_set1_epi32(range == BQ_SMALL_BYTES ? 0 : range == BQ_BYTES ? BQ_ROUNDER_BITS : start);
}

BQ_INLINE words dot_end(words sums, int32_t start, bq_packing range) {
    return range == BQ_SMALL_BYTES ? (words)add_pairs((__m256i)sums) + (uint32_t)start : sums;
}

BQ_INLINE words dot_add(words sums, words codes, const uint8_t *chunk, int quad, bq_packing range) {
    __m256i four = _mm256_set1_epi32((int32_t)bq_read32(chunk + 4 * quad)), weights = (__m256i)(codes ^ 0x80808080);
    __m256i pairs = range == BQ_BYTES ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(four, weights))
                                      : _mm256_maddubs_epi16((__m256i)codes, four);
    sums = range == BQ_SMALL_BYTES ? (words)_mm256_add_epi16((__m256i)sums, pairs) : sums + (words)add_pairs(pairs);
#ifndef BQ_SIMDE
    __asm__("" : "+x"(sums)); // or GCC regroups the chain of additions, and runs out of registers
#endif
    return sums;
}

#include "backends/cpu/kernels/avx2_long_tile.h"
#include "backends/cpu/kernels/generic/int_tile.h"
#include "backends/cpu/kernels/generic/table.h"
#include "backends/cpu/kernels/x86_look_up.h"

const bq_kernel_table bq_kernels_avx2 = {.name = "avx2",
                                         GENERIC_KERNELS,
                                         .float_tile = bq_avx2_float_tile,
                                         .look_up = look_up,
                                         .register_tokens = REGISTER_TOKENS,
                                         .quantize_long = quantize_long,
                                         .long_tile = long_tile,
                                         .longest_group = BQ_Q8_GROUP};
