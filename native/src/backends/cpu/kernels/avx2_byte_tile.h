// The product of whole-byte weights and a large batch, without a dot instruction.
//
// vpmaddubsw adds the products of a pair of columns in 16 bits, which never saturates on the activations' magnitudes.
// The first one's sign is put back by the vpmaddwd that widens the sum. If the second has the other sign, it meets its
// weight with every bit flipped, which is -w - 1. The -1 leaves a term of the token's own, so a group's sum starts
// from that.
//
// A quad has two pairs. Its line of weights is laid out once in all four forms, and each token names the one it needs.
#pragma once

#include "backends/cpu/kernels/generic/int_block.h"
#include "backends/cpu/kernels/generic/rows.h"

// So many groups' forms take half of the smallest L1.
enum { GROUP_QUADS = BQ_Q8_GROUP / 4, FLIPS = 4, FLIPPED_GROUPS = 4, FORM_UNIT = 8 };

typedef struct {
    vec scale[PANEL_VECS], excess[PANEL_VECS];
    words codes[GROUP_QUADS][FLIPS][WORDS_PER_LINE];
} flipped_group;

// One group of one token.
typedef struct {
    uint8_t magnitudes[BQ_Q8_GROUP];
    bq_group_header header;
    uint8_t forms[GROUP_QUADS]; // where each quad's form lies among its four, in the unit that an address scales by
    uint8_t signs[BQ_Q8_GROUP]; // of each pair's first, in 16 bits
} flipped_inputs;

_Static_assert(sizeof(flipped_inputs) == BQ_Q8_GROUP + BQ_LONG_SPARE_BYTES + sizeof(bq_group_header),
               "as bq_long_group_bytes()");

BQ_INLINE void quantize_flipped(flipped_inputs *out, const float *x) {
    quantize_group((uint8_t *)out, 0, 1, x, BQ_Q8_GROUP, 0);
    const __m256i codes = _mm256_set_m128i(_mm_loadu_si128((const void *)(out->magnitudes + BQ_CHUNK_COLUMNS)),
                                           _mm_loadu_si128((const void *)out->magnitudes));
    const __m256i firsts = _mm256_slli_epi16(codes, 8), flips = _mm256_srli_epi16(codes ^ firsts, 15);
    _mm256_storeu_si256((void *)out->magnitudes, _mm256_abs_epi8(codes));
    _mm256_storeu_si256((void *)out->signs, _mm256_srai_epi16(firsts, 15) | _mm256_set1_epi16(1));

    const __m256i excess = _mm256_madd_epi16(flips, _mm256_srai_epi16(codes, 8));
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(excess), _mm256_extracti128_si256(excess, 1));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4E));
    out->header.start = BQ_ROUNDER_BITS - _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xB1)));

    const __m256i forms = _mm256_madd_epi16(flips, _mm256_set1_epi32(0x00020001 * (BQ_QUAD_BYTES / FORM_UNIT)));
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(forms), _mm256_extracti128_si256(forms, 1));
    _mm_storel_epi64((void *)out->forms, _mm_packus_epi16(halves, halves));
}

BQ_INLINE void flip_group(flipped_group *out, const int_cursor *at, int_shape stored) {
    const int run_quads = bq_run_columns(stored.packing) / 4, run_bytes = bq_run_bytes(stored.packing);
    BQ_UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        out->scale[v] = group_floats(at, at->block, 0, v, 0, stored);
        out->excess[v] = vec_mul(out->scale[v], vec_set(-BQ_ROUNDER));
    }
    BQ_UNROLL for (int quad = 0; quad < GROUP_QUADS; quad++) {
        words codes[WORDS_PER_LINE];
        BQ_UNROLL for (int w = 0; w < WORDS_PER_LINE; w++) {
            codes[w] = quad_codes(at->codes + quad / run_quads * run_bytes + w * sizeof(words), 0, stored.packing,
                                  quad % run_quads);
        }
        BQ_UNROLL for (uint32_t form = 0; form < FLIPS; form++) {
            BQ_UNROLL for (int w = 0; w < WORDS_PER_LINE; w++) {
                out->codes[quad][form][w] = codes[w] ^ (0x80808080 ^ form % 2 * 0xFF00 ^ form / 2 * 0xFF000000);
            }
        }
    }
}

BQ_INLINE void add_flipped_group(vec *out, const flipped_group *weights, const flipped_inputs *inputs) {
    words sums[WORDS_PER_LINE];
    BQ_UNROLL for (int w = 0; w < WORDS_PER_LINE; w++) sums[w] = (words)_mm256_set1_epi32(inputs->header.start);
    BQ_UNROLL for (int quad = 0; quad < GROUP_QUADS; quad++) {
        const uint8_t *form = (const uint8_t *)weights + (size_t)inputs->forms[quad] * FORM_UNIT;
        BQ_KEEP("+r", form);
        const __m256i *codes = (const __m256i *)((const flipped_group *)form)->codes[quad];
        const __m256i four = _mm256_set1_epi32((int32_t)bq_read32(inputs->magnitudes + 4 * quad));
        const __m256i signs = _mm256_set1_epi32((int32_t)bq_read32(inputs->signs + 4 * quad));
        BQ_UNROLL for (int w = 0; w < WORDS_PER_LINE; w++) {
            sums[w] += (words)_mm256_madd_epi16(_mm256_maddubs_epi16(four, codes[w]), signs);
            BQ_KEEP("+x", sums[w]);
        }
    }
    BQ_UNROLL for (int v = 0; v < PANEL_VECS; v++) {
        const vec product = vec_fma(vec_from_words(sums + v * WORDS_PER_VEC), weights->scale[v], weights->excess[v]);
        out[v] = vec_fma(product, vec_set(inputs->header.scale), out[v]);
    }
}

BQ_INLINE void byte_tile_as(const bq_long_tile *tile, bq_packing packing) {
    const int_shape stored = {.packing = packing, .vecs = PANEL_VECS};
    const bq_int_tile panel = {.weights = tile->weights, .activations = tile->weights, .format = tile->format};
    const size_t step = (uint32_t)tile->ahead_bytes / (tile->tokens * tile->groups);
    const uint8_t *ahead = tile->ahead;
    int_cursor at = cursor_for(&panel, 0, stored);
    for (int first = 0; first < tile->groups; first += FLIPPED_GROUPS) {
        _Alignas(BQ_CACHE_LINE) flipped_group ready[FLIPPED_GROUPS];
        flipped_group *const end = ready + bq_min(FLIPPED_GROUPS, tile->groups - first);
        for (flipped_group *group = ready; group < end; group++, next_group(&at)) flip_group(group, &at, stored);
        for (size_t t = 0; t < (size_t)tile->tokens; t++) {
            const flipped_inputs *inputs = (const flipped_inputs *)tile->activations +
                                           (t / BQ_LONG_TOKENS * tile->row_groups + first) * BQ_LONG_TOKENS +
                                           t % BQ_LONG_TOKENS;
            float *kept = tile->out + t * tile->out_pitch;
            vec out[PANEL_VECS];
            BQ_UNROLL for (int v = 0; v < PANEL_VECS; v++) out[v] =
                tile->fresh && !first ? vec_set(0) : vec_load(kept + v * BQ_LANES);
            for (const flipped_group *group = ready; group < end; group++, inputs += BQ_LONG_TOKENS) {
                __builtin_prefetch(ahead, 0, 2), ahead += step;
                // The next tile of tokens lies too far on for the CPU to guess.
                const uint8_t *later = (const uint8_t *)(inputs + tile->row_groups * BQ_LONG_TOKENS);
                __builtin_prefetch(later), __builtin_prefetch(later + BQ_CACHE_LINE);
                add_flipped_group(out, group, inputs);
            }
            BQ_UNROLL for (int v = 0; v < PANEL_VECS; v++) vec_store(kept + v * BQ_LANES, out[v]);
        }
    }
}

// Each is a function, since the compiler allocates registers badly in a large one.
__attribute__((noinline)) static void long_levels(const bq_long_tile *tile) { byte_tile_as(tile, BQ_LEVELS); }
__attribute__((noinline)) static void long_bytes(const bq_long_tile *tile) { byte_tile_as(tile, BQ_BYTES); }
