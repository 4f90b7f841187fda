// The kernels for AVX2 with FMA and F16C.
//
// The integer product takes 16 rows (two registers) by up to 4 tokens at a time, one group after another. vpmaddubsw
// saturates, so the two kinds of weight differ:
//   - ternary codes are small enough to add up a whole group in 16 bits;
//   - Q8 weights give their signs to the activations, and each step is widened to 32 bits.
#include "kernels/avx2_vector.h"

#include "kernels/generic/table.h"

enum { BLOCK_TOKENS = 4 };

typedef enum { PACKED_TERNARY, UNPACKED_TERNARY, Q8 } weight_kind;

BQ_INLINE __m256i load_bytes(const uint8_t *at) { return _mm256_loadu_si256((const void *)at); }

BQ_INLINE __m256i plane(__m256i codes, int quad) {
    return _mm256_and_si256(quad ? _mm256_srli_epi32(codes, 2 * quad) : codes, _mm256_set1_epi8(3));
}

BQ_INLINE __m256i add_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

// Keeps GCC from regrouping a chain of additions, which makes it run out of registers.
BQ_INLINE __m256i pinned(__m256i sums) {
#ifndef BQ_SIMDE
    __asm__("" : "+x"(sums));
#endif
    return sums;
}

// One group, for rows [row, row + 16) and tokens [first, first + tokens).
BQ_INLINE void int_block(const bq_int_tile *tile, const uint8_t *panel, const uint8_t *inputs, int row, int first,
                         weight_kind kind, int tokens) {
    const int input_step = tile->tokens * BQ_CHUNK_COLUMNS;
    const bq_group_header *headers = (const bq_group_header *)(inputs + tile->group * tile->tokens) + first;
    const uint8_t *weights = panel + BQ_PANEL_SCALE_BYTES + 4 * row;
    const bool streams = !tile->ahead && first == 0;
    inputs += first * BQ_CHUNK_COLUMNS;

    __m256i sums[BLOCK_TOKENS][2];
    BQ_UNROLL for (int t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = _mm256_setzero_si256();
    for (int left = tile->group; left; left -= BQ_CHUNK_COLUMNS, inputs += input_step) {
        BQ_UNROLL for (int quad = 0; quad < 4; quad++) {
            if (kind != UNPACKED_TERNARY && (kind == Q8 || quad == 0) && streams)
                __builtin_prefetch(weights + BQ_PREFETCH_BYTES, 0, 2);
            __m256i rows[2], magnitudes[2];
            BQ_UNROLL for (int half = 0; half < 2; half++) {
                rows[half] = load_bytes(weights + 32 * half);
                if (kind == PACKED_TERNARY) rows[half] = plane(rows[half], quad);
                if (kind == Q8) rows[half] = _mm256_xor_si256(rows[half], _mm256_set1_epi8(-BQ_Q8_OFFSET));
                magnitudes[half] = kind == Q8 ? _mm256_abs_epi8(rows[half]) : rows[half];
            }
            BQ_UNROLL for (int t = 0; t < tokens; t++) {
                __m256i four = _mm256_set1_epi32((int32_t)bq_read32(inputs + t * BQ_CHUNK_COLUMNS + 4 * quad));
                BQ_UNROLL for (int half = 0; half < 2; half++) {
                    __m256i pairs =
                        _mm256_maddubs_epi16(magnitudes[half], kind == Q8 ? _mm256_sign_epi8(four, rows[half]) : four);
                    sums[t][half] = pinned(kind == Q8 ? _mm256_add_epi32(sums[t][half], add_pairs(pairs))
                                                      : _mm256_add_epi16(sums[t][half], pairs));
                }
            }
            if (kind != PACKED_TERNARY || quad == 3) weights += BQ_QUAD_BYTES;
        }
    }

    vec scale = vec_load_f16(panel + 2 * row), excess = vec_mul(scale, vec_set(-BQ_ROUNDER));
    BQ_UNROLL for (int t = 0; t < tokens; t++) {
        vec product;
        if (kind == Q8) {
            product = vec_mul((vec){_mm256_cvtepi32_ps(sums[t][0]), _mm256_cvtepi32_ps(sums[t][1])}, scale);
        } else {
            __m256i start = _mm256_set1_epi32(headers[t].start);
            vec biased = {_mm256_castsi256_ps(_mm256_add_epi32(add_pairs(sums[t][0]), start)),
                          _mm256_castsi256_ps(_mm256_add_epi32(add_pairs(sums[t][1]), start))};
            product = vec_fma(biased, scale, excess);
        }
        float *out = tile->out + (first + t) * tile->out_pitch + row;
        vec_store(out, vec_fma(product, vec_set(headers[t].scale), vec_load(out)));
    }
}

BQ_INLINE void int_tile_of(const bq_int_tile *shared, weight_kind kind) {
    const bq_int_tile copy = *shared, *tile = &copy; // which stores to the output cannot alias
    const uint8_t *panel = tile->weights, *inputs = tile->activations, *ahead = tile->ahead;
    for (int g = 0; g < tile->groups; g++) {
        if (!ahead) __builtin_prefetch(panel + BQ_PREFETCH_BYTES, 0, 2);
        for (int i = 0; ahead && i < tile->group; i += BQ_CHUNK_COLUMNS) __builtin_prefetch(ahead, 0, 2), ahead += 64;
        for (int first = 0; first < tile->tokens; first += BLOCK_TOKENS)
            for (int row = 0; row < BQ_PANEL_ROWS; row += BQ_LANES)
                switch (bq_min(tile->tokens - first, BLOCK_TOKENS)) {
                    BQ_CASES_TO_4(int_block, tile, panel, inputs, row, first, kind)
                }
        panel += bq_panel_group_bytes(tile->group, tile->bits);
        inputs += bq_tile_group_bytes(tile->group, tile->tokens);
    }
}

static void int_tile(const bq_int_tile *tile) {
    if (tile->bits == 2)
        int_tile_of(tile, PACKED_TERNARY);
    else if (tile->offset == BQ_TERNARY_OFFSET)
        int_tile_of(tile, UNPACKED_TERNARY);
    else
        int_tile_of(tile, Q8);
}

const bq_kernel_table bq_kernels_avx2 = {.name = "avx2", .int_tile = int_tile, GENERIC_KERNELS};
