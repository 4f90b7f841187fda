// The kernels for AVX-512 with VNNI.
//
// The integer product keeps a panel's 32 rows (two registers) by up to 12 tokens in 24 registers. A step takes one
// quad: two registers of weights, and per token one broadcast and two dot instructions.
#include "kernels/avx512_vector.h"

#include "kernels/generic/table.h"

BQ_INLINE __m512i plane(__m512i codes, int quad) {
    return _mm512_and_si512(quad ? _mm512_srli_epi32(codes, 2 * quad) : codes, _mm512_set1_epi8(3));
}

BQ_INLINE __m512i add_dots(__m512i sums, __m512i weights, __m512i inputs) {
#ifdef BQ_SIMDE
    return _mm512_dpbusd_epi32(sums, weights, inputs);
#else
    // With the intrinsic, GCC copies each accumulator to another register and back around every instruction.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
#endif
}

BQ_INLINE void int_block(const bq_int_tile *tile, int bits, bool streams, int tokens) {
    // With few tokens, alternate quads use separate sums, or each dot instruction would wait for the last.
    const int ways = tokens <= 2 ? 2 : 1, chunk_bytes = BQ_QUAD_BYTES * bits / 2;
    const int input_bytes = tile->group * tokens;
    const size_t out_pitch = tile->out_pitch;
    const uint8_t *weights = tile->weights, *inputs = tile->activations, *ahead = tile->ahead;
    float *const out = tile->out;

    for (int groups = tile->groups; groups; groups--) {
        const uint8_t *scales = weights;
        const bq_group_header *headers = (const bq_group_header *)(inputs + input_bytes);
        if (streams) __builtin_prefetch(weights + BQ_PREFETCH_BYTES, 0, 2);
        weights += BQ_PANEL_SCALE_BYTES;

        __m512i sums[2][BQ_TILE_TOKENS][2];
        BQ_UNROLL for (int t = 0; t < tokens; t++) {
            sums[0][t][0] = sums[0][t][1] = _mm512_set1_epi32(headers[t].start);
            sums[1][t][0] = sums[1][t][1] = _mm512_setzero_si512();
        }
        do {
            if (!streams) __builtin_prefetch(ahead, 0, 2), ahead += 64;
            BQ_UNROLL for (int quad = 0; quad < 4; quad++) {
                __m512i rows[2];
                BQ_UNROLL for (int half = 0; half < 2; half++) {
                    const uint8_t *line = weights + (bits == 8 ? quad * BQ_QUAD_BYTES : 0) + 64 * half;
                    if (streams && (bits == 8 || quad == 0)) __builtin_prefetch(line + BQ_PREFETCH_BYTES, 0, 2);
                    rows[half] = bits == 8 ? _mm512_loadu_si512(line) : plane(_mm512_loadu_si512(line), quad);
                }
                BQ_UNROLL for (int t = 0; t < tokens; t++) {
                    __m512i four = _mm512_set1_epi32((int32_t)bq_read32(inputs + t * BQ_CHUNK_COLUMNS + 4 * quad));
                    BQ_UNROLL for (int half = 0; half < 2; half++) {
                        sums[quad % ways][t][half] = add_dots(sums[quad % ways][t][half], rows[half], four);
                    }
                }
            }
            weights += chunk_bytes, inputs += tokens * BQ_CHUNK_COLUMNS;
        } while (inputs < (const uint8_t *)headers);
        inputs += tokens * sizeof *headers;

        // A sum's bits are the float BQ_ROUNDER + n. An f16 scale times BQ_ROUNDER is exact, so one FMA gives n *
        // scale.
        vec scale[2], excess[2];
        BQ_UNROLL for (int half = 0; half < 2; half++) {
            scale[half] = vec_load_f16(scales + 2 * BQ_LANES * half);
            excess[half] = vec_mul(scale[half], vec_set(-BQ_ROUNDER));
        }
        float *row = out;
        BQ_UNROLL for (int t = 0; t < tokens; t++, row += out_pitch) {
            vec input_scale = vec_set(headers[t].scale);
            BQ_UNROLL for (int half = 0; half < 2; half++) {
                __m512i sum = ways == 2 ? _mm512_add_epi32(sums[0][t][half], sums[1][t][half]) : sums[0][t][half];
                vec product = vec_fma(_mm512_castsi512_ps(sum), scale[half], excess[half]);
                vec_store(row + half * BQ_LANES, vec_fma(product, input_scale, vec_load(row + half * BQ_LANES)));
            }
        }
    }
}

static void int_tile(const bq_int_tile *tile) {
    if (tile->bits == 2) switch (tile->tokens) {
            BQ_CASES_TO_12(int_block, tile, 2, true)
        }
    else if (!tile->ahead)
        switch (tile->tokens) { BQ_CASES_TO_12(int_block, tile, 8, true) }
    else
        switch (tile->tokens) { BQ_CASES_TO_12(int_block, tile, 8, false) }
}

const bq_kernel_table bq_kernels_avx512 = {.name = "avx512", .int_tile = int_tile, GENERIC_KERNELS};
