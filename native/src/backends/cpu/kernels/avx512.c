// The kernels for AVX-512 with VNNI. The integer product keeps a panel's 32 rows by up to 12 tokens in 24 registers.
#include "backends/cpu/kernels/avx512_vector.h"

enum { BLOCK_VECS = 2, SUMS_ARE_32_BITS = true };

BQ_INLINE int block_tokens(bq_packing packing BQ_UNUSED) { return 12; }

BQ_INLINE words dot_begin(int32_t start, bq_packing range BQ_UNUSED) { return (words)_mm512_set1_epi32(start); }
BQ_INLINE words dot_end(words sums, int32_t start BQ_UNUSED, bq_packing range BQ_UNUSED) { return sums; }

BQ_INLINE words dot_add(words sums, words codes, const uint8_t *chunk, int quad, bq_packing range BQ_UNUSED) {
    return dot_quads(sums, codes, (words)_mm512_set1_epi32((int32_t)bq_read32(chunk + 4 * quad)));
}

#include "backends/cpu/kernels/generic/float_tile.h"
#include "backends/cpu/kernels/generic/int_tile.h"
#include "backends/cpu/kernels/generic/table.h"
#include "backends/cpu/kernels/x86_look_up.h"

const bq_kernel_table bq_kernels_avx512 = {.name = "avx512",
                                           GENERIC_KERNELS,
                                           .float_tile = float_tile,
                                           .look_up = look_up,
                                           .register_tokens = REGISTER_TOKENS};
