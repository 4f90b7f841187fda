// The kernels for AVX2 with the 256-bit dot instruction. The integer product keeps 16 rows by up to 6 tokens in 12
// registers.
#include "backends/cpu/kernels/avx2_vector.h"

enum { BLOCK_VECS = 1, SUMS_ARE_32_BITS = true };

BQ_INLINE int block_tokens(bq_packing packing BQ_UNUSED) { return 6; }

BQ_INLINE words dot_begin(int32_t start, bq_packing range BQ_UNUSED) { return (words)_mm256_set1_epi32(start); }
BQ_INLINE words dot_end(words sums, int32_t start BQ_UNUSED, bq_packing range BQ_UNUSED) { return sums; }

BQ_INLINE words dot_add(words sums, words codes, const uint8_t *chunk, int quad, bq_packing range BQ_UNUSED) {
    __m256i four = _mm256_set1_epi32((int32_t)bq_read32(chunk + 4 * quad));
#ifdef BQ_SIMDE
    return (words)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)codes, four);
#else
    // Without the prefix, this would assemble to the AVX-512 instruction of the same name.
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(four));
    return sums;
#endif
}

#include "backends/cpu/kernels/generic/int_tile.h"
#include "backends/cpu/kernels/generic/table.h"

const bq_kernel_table bq_kernels_avx_vnni = {.name = "avx-vnni", GENERIC_KERNELS, .float_tile = bq_avx2_float_tile};
