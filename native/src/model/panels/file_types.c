#include "model/panels/file_types.h"

#include <math.h>

#include "core/numbers.h"

// Files spread `count` bytes' fields over a stretch of codes: first every byte's lowest field, then the next. This
// adds such fields to the codes, from bit `to` up.
static inline void add_fields(uint8_t *restrict codes, int to, const uint8_t *restrict bytes, int count, int width) {
    for (int from = 0; from < 8; from += width, codes += count)
        for (int i = 0; i < count; i++) codes[i] |= (uint8_t)((bytes[i] >> from & ((1 << width) - 1)) << to);
}

// Starts `columns` codes from fields that are spread in stretches of `count` bytes.
static inline void read_fields(uint8_t *codes, int columns, const uint8_t *bytes, int count, int width) {
    memset(codes, 0, columns);
    for (int first = 0; first < columns; first += count * 8 / width, bytes += count)
        add_fields(codes + first, 0, bytes, count, width);
}

static inline void add_consecutive_bits(uint8_t *codes, int to, const uint8_t *bytes, int count) {
    for (int i = 0; i < count; i++) {
        uint64_t eight, bits = bytes[i] * 0x0101010101010101u & 0x8040201008040201u; // byte k keeps bit k
        memcpy(&eight, codes + 8 * i, sizeof eight);
        eight |= ((bits + 0x7F7F7F7F7F7F7F7Fu) >> 7 & 0x0101010101010101u) << to;
        memcpy(codes + 8 * i, &eight, sizeof eight);
    }
}

// Each byte is a base-3 fraction: multiplying by 3 pushes its next digit out of the top.
static inline void read_trits(uint8_t *codes, const uint8_t *bytes, int count, int digits) {
    uint8_t fractions[32];
    memcpy(fractions, bytes, count);
    for (int digit = 0; digit < digits; digit++)
        for (int i = 0; i < count; i++) {
            uint16_t tripled = (uint16_t)(3 * fractions[i]);
            codes[digit * count + i] = tripled >> 8;
            fractions[i] = (uint8_t)tripled;
        }
}

static void read_q8_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block);
    for (int i = 0; i < 32; i++) out->codes[i] = block[2 + i] ^ 0x80;
}

static void read_q4_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block);
    read_fields(out->codes, 32, block + 2, 16, 4);
}

static void read_q4_1(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block), out->minimum = bq_read16(block + 2);
    read_fields(out->codes, 32, block + 4, 16, 4);
}

static void read_q5_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block);
    read_fields(out->codes, 32, block + 6, 16, 4);
    add_consecutive_bits(out->codes, 4, block + 2, 4);
}

static void read_q5_1(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block), out->minimum = bq_read16(block + 2);
    read_fields(out->codes, 32, block + 8, 16, 4);
    add_consecutive_bits(out->codes, 4, block + 4, 4);
}

// The first 16 bytes of Q4_K and Q5_K. The factors have 6 bits; the last four groups keep their top two in the spare
// bits of the first four. The file's minimum is to be subtracted.
static void read_k_scales(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block), out->minimum = bq_read16(block + 2) ^ 0x8000;
    for (int g = 0; g < 4; g++) {
        const uint8_t scale = block[4 + g], minimum = block[8 + g], later = block[12 + g];
        out->scale_factors[g] = scale & 63, out->minimum_factors[g] = minimum & 63;
        out->scale_factors[4 + g] = (int8_t)((later & 15) | scale >> 6 << 4);
        out->minimum_factors[4 + g] = (int8_t)(later >> 4 | minimum >> 6 << 4);
    }
}

static void read_q2_k(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 80), out->minimum = bq_read16(block + 82) ^ 0x8000;
    for (int g = 0; g < 16; g++) out->scale_factors[g] = block[g] & 15, out->minimum_factors[g] = block[g] >> 4;
    read_fields(out->codes, 256, block + 16, 32, 2);
}

static void read_q3_k(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 108);
    uint8_t factors[16];
    read_fields(factors, 16, block + 96, 8, 4);
    add_fields(factors, 4, block + 104, 4, 2);
    for (int g = 0; g < 16; g++) out->scale_factors[g] = (int8_t)(factors[g] - 32);
    read_fields(out->codes, 256, block + 32, 32, 2);
    add_fields(out->codes, 2, block, 32, 1);
}

static void read_q4_k(bq_block_row *out, const uint8_t *block) {
    read_k_scales(out, block);
    read_fields(out->codes, 256, block + 16, 32, 4);
}

static void read_q5_k(bq_block_row *out, const uint8_t *block) {
    read_k_scales(out, block);
    read_fields(out->codes, 256, block + 48, 32, 4);
    add_fields(out->codes, 4, block + 16, 32, 1);
}

static void read_q6_k(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 208);
    memcpy(out->scale_factors, block + 192, 16);
    read_fields(out->codes, 256, block, 64, 4);
    for (int half = 0; half < 2; half++) add_fields(out->codes + 128 * half, 4, block + 128 + 32 * half, 32, 2);
}

static void read_iq4_xs(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block);
    const uint32_t high = bq_read16(block + 2), low = bq_read32(block + 4);
    for (int g = 0; g < 8; g++) out->scale_factors[g] = (int8_t)((low >> 4 * g & 15) | (high >> 2 * g & 3) << 4) - 32;
    read_fields(out->codes, 256, block + 8, 16, 4);
}

// The scale is half a power of two, since the codes are doubled. f16 holds those from 2^-24 to 2^15.
static void read_mxfp4(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_to_f16(ldexpf(1, block[0] - 128));
    read_fields(out->codes, 32, block + 1, 16, 4);
}

static void read_q1_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block);
    memset(out->codes, 0, 128);
    add_consecutive_bits(out->codes, 1, block + 2, 16);
}

static void read_ptq1_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 26);
    read_trits(out->codes, block, 16, 5);
    read_trits(out->codes + 80, block + 16, 8, 5);
    read_trits(out->codes + 120, block + 24, 2, 4);
}

static void read_tq1_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 52);
    read_trits(out->codes, block, 32, 5);
    read_trits(out->codes + 160, block + 32, 16, 5);
    read_trits(out->codes + 240, block + 48, 4, 4);
}

static void read_tq2_0(bq_block_row *out, const uint8_t *block) {
    out->scale = bq_read16(block + 64);
    read_fields(out->codes, 256, block, 32, 2);
}

// The packing, offset and group, then what else the format has.
#define FORMAT(packing_, ...) {.packing = packing_, __VA_ARGS__}

static const bq_file_type TYPES[] = {
    [BQ_F32] = {.weights = 1, .bytes = 4},
    [BQ_F16] = {.weights = 1, .bytes = 2},
    [BQ_BF16] = {.weights = 1, .bytes = 2},
    [BQ_Q8_0] = {32, 34, FORMAT(BQ_BYTES, 128, 32), read_q8_0},
    [BQ_Q2_0] = {64, 18, FORMAT(BQ_2_BITS, 1, 64), NULL},
    [BQ_PQ2_0] = {128, 34, FORMAT(BQ_2_BITS, 1, 128), NULL},
    [BQ_PTQ1_0] = {128, 28, FORMAT(BQ_2_BITS, 1, 128), read_ptq1_0},
    [BQ_Q1_0] = {128, 18, FORMAT(BQ_BINARY, 1, 128), read_q1_0},
    [BQ_TQ1_0] = {256, 54, FORMAT(BQ_TRITS, 1, 128), read_tq1_0},
    [BQ_TQ2_0] = {256, 66, FORMAT(BQ_2_BITS, 1, 128), read_tq2_0},
    [BQ_Q4_0] = {32, 18, FORMAT(BQ_4_BITS, 8, 32), read_q4_0},
    [BQ_Q4_1] = {32, 20, FORMAT(BQ_4_BITS, 0, 32, .minima = true), read_q4_1},
    [BQ_Q5_0] = {32, 22, FORMAT(BQ_5_BITS, 16, 32), read_q5_0},
    [BQ_Q5_1] = {32, 24, FORMAT(BQ_5_BITS, 0, 32, .minima = true), read_q5_1},
    [BQ_Q4_K] = {256, 144, FORMAT(BQ_4_BITS, 0, 32, .minima = true, .two_level = true), read_q4_k},
    [BQ_Q5_K] = {256, 176, FORMAT(BQ_5_BITS, 0, 32, .minima = true, .two_level = true), read_q5_k},
    [BQ_Q6_K] = {256, 210, FORMAT(BQ_6_BITS, 32, 16, .two_level = true), read_q6_k},
    [BQ_IQ4_NL] = {32, 18, FORMAT(BQ_LEVELS, 128, 32), read_q4_0},
    [BQ_IQ4_XS] = {256, 136, FORMAT(BQ_LEVELS, 128, 32, .two_level = true), read_iq4_xs},
    [BQ_Q2_K] = {256, 84, FORMAT(BQ_2_BITS, 0, 16, .minima = true, .two_level = true), read_q2_k},
    [BQ_Q3_K] = {256, 110, FORMAT(BQ_3_BITS, 4, 16, .two_level = true), read_q3_k},
    [BQ_MXFP4] = {32, 17, FORMAT(BQ_FP4, 12, 32), read_mxfp4},
};

const bq_file_type *bq_file_type_of(bq_type type) { return type < sizeof TYPES / sizeof *TYPES ? &TYPES[type] : NULL; }

void bq_round_to_q8(bq_block_row *out, const float *values) {
    float largest = 0;
    bool finite = true;
    for (int i = 0; i < BQ_Q8_GROUP; i++) {
        finite &= isfinite(values[i]) != 0;
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    }
    const float scale = largest / 127, factor = scale > 0x1p-100f ? 1 / scale : 0;
    out->scale = bq_to_f16(finite ? scale : NAN);
    memset(out->codes, BQ_Q8_OFFSET, BQ_Q8_GROUP);
    for (int i = 0; finite && i < BQ_Q8_GROUP; i++)
        out->codes[i] += (uint8_t)(int)((double)(values[i] * factor) + copysign(0.5, values[i]));
}
