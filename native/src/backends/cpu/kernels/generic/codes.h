// Turns packed codes into bytes, a register at a time.
//
// The instruction set supplies `words`, a register of 32-bit lanes that takes C's operators, with words_look_up() and
// words_first_trits().
#pragma once

#include <string.h>

enum { WORDS_PER_VEC = BQ_LANES * sizeof(uint32_t) / sizeof(words), WORDS_PER_LINE = BQ_QUAD_BYTES / sizeof(words) };

typedef uint8_t bytes __attribute__((vector_size(sizeof(words))));

BQ_INLINE words words_load(const uint8_t *at) {
    words loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

// A quad's field of `width` bits, moved to bit `to` of each byte.
BQ_INLINE words field(const uint8_t *lines, int quad, int width, int to) {
    const int from = quad * width % 8;
    words line = words_load(lines + quad * width / 8 * BQ_QUAD_BYTES);
    return (from > to ? line >> (from - to) : line << (to - from)) & (((1u << width) - 1) << to) * 0x01010101;
}

// The compiler shares the multiplications among the five quads of a line.
BQ_INLINE words trits(const uint8_t *lines, int quad) {
    bytes fractions = (bytes)words_load(lines + quad / 5 * BQ_QUAD_BYTES);
    BQ_UNROLL for (int digit = 0; digit < quad % 5; digit++) fractions *= 3;
    return words_first_trits((words)fractions);
}

// One quad of a run, for the rows from `row` on, whose lanes begin at `run`.
BQ_INLINE words quad_codes(const uint8_t *run, int row, bq_packing packing, int quad) {
    const int half = row % BQ_PANEL_ROWS / BQ_LANES;
    switch (packing) {
    case BQ_BINARY: return field(run, quad, 1, 1);
    case BQ_TRITS: return trits(run, quad);
    case BQ_2_BITS: return field(run, quad, 2, 0);
    case BQ_3_BITS: return field(run, quad, 2, 0) | field(run + (BQ_QUAD_BYTES >> half), 4 * half + quad, 1, 2);
    case BQ_4_BITS: return field(run, quad, 4, 0);
    case BQ_FP4:
    case BQ_LEVELS: return words_look_up(bq_levels(packing), field(run, quad, 4, 0));
    case BQ_5_BITS: return field(run, quad, 4, 0) | field(run + 4 * BQ_QUAD_BYTES, quad, 1, 4);
    case BQ_6_BITS: return field(run, quad, 4, 0) | field(run + 2 * BQ_QUAD_BYTES, quad, 2, 4);
    default: return words_load(run + quad * BQ_QUAD_BYTES);
    }
}

BQ_INLINE void unpack_as(uint8_t *restrict out, const uint8_t *restrict panel, bq_format format, int blocks,
                         bq_packing packing) {
    const size_t codes_at = bq_codes_at(format);
    const int quads = bq_run_columns(packing) / 4, runs = bq_block_columns(format) / bq_run_columns(packing);
    for (; blocks; blocks--) {
        for (const uint8_t *codes = panel + codes_at; panel < codes; panel += 64, out += 64) memcpy(out, panel, 64);
        for (int run = 0; run < runs; run++) {
            BQ_UNROLL for (size_t lane = 0; lane < BQ_QUAD_BYTES; lane += sizeof(words)) {
                BQ_UNROLL for (int quad = 0; quad < quads; quad++) {
                    words codes = quad_codes(panel + lane, (int)lane / 4, packing, quad);
                    memcpy(out + quad * BQ_QUAD_BYTES + lane, &codes, sizeof codes);
                }
            }
            panel += bq_run_bytes(packing), out += quads * BQ_QUAD_BYTES;
        }
    }
}

static void unpack(uint8_t *out, const uint8_t *panel, bq_format format, int blocks) {
    switch (format.packing) {
        BQ_CASE(BQ_BINARY, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_TRITS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_2_BITS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_3_BITS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_FP4, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_4_BITS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_LEVELS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_5_BITS, unpack_as, out, panel, format, blocks)
        BQ_CASE(BQ_6_BITS, unpack_as, out, panel, format, blocks)
    default: break;
    }
}
