#include "model/panels/block.h"

#include "core/numbers.h"

enum { EACH_BYTE = 0x01010101, TRITS_PER_BYTE = 5 };

// Below, `lane` points at the row's four bytes in a run's first line.

// Stores bits [from, from + width) of each code, and returns the lane of the line that follows.
static inline uint8_t *write_field(uint8_t *lane, const uint8_t *codes, int columns, int from, int width) {
    const uint32_t mask = ((1u << width) - 1) * EACH_BYTE;
    for (const uint8_t *end = codes + columns; codes < end; lane += BQ_QUAD_BYTES) {
        uint32_t line = 0;
        for (int to = 0; to < 8; to += width, codes += 4) line |= (bq_read32(codes) >> from & mask) << to;
        memcpy(lane, &line, sizeof line);
    }
    return lane;
}

// Adds a field to `codes`, from bit `to` up.
static inline const uint8_t *read_field(uint8_t *codes, const uint8_t *lane, int columns, int to, int width) {
    const uint32_t mask = ((1u << width) - 1) * EACH_BYTE;
    for (const uint8_t *end = codes + columns; codes < end; lane += BQ_QUAD_BYTES)
        for (int from = 0; from < 8; from += width, codes += 4) {
            uint32_t quad = bq_read32(codes) | (bq_read32(lane) >> from & mask) << to;
            memcpy(codes, &quad, sizeof quad);
        }
    return lane;
}

static uint8_t *write_trits(uint8_t *lane, const uint8_t *codes, int columns) {
    for (int first = 0; first < columns; first += 4 * TRITS_PER_BYTE, lane += BQ_QUAD_BYTES) {
        uint32_t digits = 0; // of four bytes at once: none passes 242
        for (int column = first; column < first + 4 * TRITS_PER_BYTE; column += 4)
            digits = 3 * digits + (column < columns ? bq_read32(codes + column) : 0);
        for (int i = 0; i < 4; i++) lane[i] = bq_trits_byte(digits >> 8 * i & 0xFF);
    }
    return lane;
}

static const uint8_t *read_trits(uint8_t *codes, const uint8_t *lane, int columns) {
    for (int first = 0; first < columns; first += 4 * TRITS_PER_BYTE, lane += BQ_QUAD_BYTES)
        for (int i = 0; i < 4; i++) {
            uint8_t fraction = lane[i] ^ 0x80;
            for (int column = first + i; column < bq_min(first + 4 * TRITS_PER_BYTE, columns); column += 4) {
                codes[column] = (uint8_t)(3 * fraction >> 8);
                fraction *= 3;
            }
        }
    return lane;
}

// `lane` is where the row would lie in a whole line. Its partner's nibbles are kept.
static uint8_t *write_third_bits(uint8_t *lane, int row, const uint8_t *codes) {
    const int shift = row / BQ_LANES * 4;
    uint8_t *shared = lane - row / BQ_LANES * BQ_QUAD_BYTES / 2;
    uint32_t line = bq_read32(shared) & 0xF0F0F0F0 >> shift;
    for (int quad = 0; quad < 4; quad++) line |= (bq_read32(codes + 4 * quad) >> 2 & EACH_BYTE) << (shift + quad);
    memcpy(shared, &line, sizeof line);
    return lane + BQ_QUAD_BYTES / 2;
}

static const uint8_t *read_third_bits(uint8_t *codes, const uint8_t *lane, int row) {
    const uint8_t *shared = lane - row / BQ_LANES * BQ_QUAD_BYTES / 2;
    for (int i = 0; i < BQ_CHUNK_COLUMNS; i++) codes[i] |= (shared[i % 4] >> (row / BQ_LANES * 4 + i / 4) & 1) << 2;
    return lane + BQ_QUAD_BYTES / 2;
}

static uint8_t *write_run(uint8_t *lane, bq_packing packing, int row, const uint8_t *codes) {
    switch (packing) {
    case BQ_BINARY: return write_field(lane, codes, 32, 1, 1);
    case BQ_TRITS: return write_trits(lane, codes, 128);
    case BQ_2_BITS: return write_field(lane, codes, 16, 0, 2);
    case BQ_3_BITS: return write_third_bits(write_field(lane, codes, 16, 0, 2), row, codes);
    case BQ_4_BITS:
    case BQ_FP4:
    case BQ_LEVELS: return write_field(lane, codes, 16, 0, 4);
    case BQ_5_BITS: return write_field(write_field(lane, codes, 32, 0, 4), codes, 32, 4, 1);
    case BQ_6_BITS: return write_field(write_field(lane, codes, 16, 0, 4), codes, 16, 4, 2);
    default: return write_field(lane, codes, 16, 0, 8);
    }
}

static const uint8_t *read_run(uint8_t *codes, bq_packing packing, int row, const uint8_t *lane) {
    switch (packing) {
    case BQ_BINARY: return read_field(codes, lane, 32, 1, 1);
    case BQ_TRITS: return read_trits(codes, lane, 128);
    case BQ_2_BITS: return read_field(codes, lane, 16, 0, 2);
    case BQ_3_BITS: return read_third_bits(codes, read_field(codes, lane, 16, 0, 2), row);
    case BQ_4_BITS:
    case BQ_FP4:
    case BQ_LEVELS: return read_field(codes, lane, 16, 0, 4);
    case BQ_5_BITS: return read_field(codes, read_field(codes, lane, 32, 0, 4), 32, 4, 1);
    case BQ_6_BITS: return read_field(codes, read_field(codes, lane, 16, 0, 4), 16, 4, 2);
    default: return read_field(codes, lane, 16, 0, 8);
    }
}

void bq_block_write(uint8_t *block, bq_format format, int row, const bq_block_row *source, int first) {
    const int columns = bq_block_columns(format);
    memcpy(block + 2 * row, &source->scale, 2);
    if (format.minima) memcpy(block + BQ_PANEL_SCALE_BYTES + 2 * row, &source->minimum, 2);
    int8_t *scale_factors = (int8_t *)block + bq_scale_factors_at(format) + row;
    int8_t *minimum_factors = (int8_t *)block + bq_minimum_factors_at(format) + row;
    for (int g = 0; format.two_level && g * format.group < columns; g++) {
        scale_factors[g * BQ_PANEL_ROWS] = source->scale_factors[g];
        if (bq_shares_factors(format))
            scale_factors[g * BQ_PANEL_ROWS] += (int8_t)(16 * (source->minimum_factors[g] - 8));
        else if (format.minima)
            minimum_factors[g * BQ_PANEL_ROWS] = source->minimum_factors[g];
    }
    uint8_t *lane = block + bq_codes_at(format) + 4 * row;
    for (int column = 0; column < columns; column += bq_run_columns(format.packing))
        lane = write_run(lane, format.packing, row, source->codes + first + column);
}

void bq_block_read(bq_block_row *out, const uint8_t *block, bq_format format, int row) {
    const int columns = bq_block_columns(format);
    out->scale = bq_read16(block + 2 * row);
    if (format.minima) out->minimum = bq_read16(block + BQ_PANEL_SCALE_BYTES + 2 * row);
    const int8_t *scale_factors = (const int8_t *)block + bq_scale_factors_at(format) + row;
    const int8_t *minimum_factors = (const int8_t *)block + bq_minimum_factors_at(format) + row;
    for (int g = 0; format.two_level && g * format.group < columns; g++) {
        out->scale_factors[g] = scale_factors[g * BQ_PANEL_ROWS];
        if (format.minima) out->minimum_factors[g] = minimum_factors[g * BQ_PANEL_ROWS];
        if (bq_shares_factors(format))
            out->scale_factors[g] &= 15, out->minimum_factors[g] = (int8_t)((out->minimum_factors[g] + 128) / 16);
    }
    memset(out->codes, 0, sizeof out->codes);
    const uint8_t *lane = block + bq_codes_at(format) + 4 * row;
    for (int column = 0; column < columns; column += bq_run_columns(format.packing))
        lane = read_run(out->codes + column, format.packing, row, lane);
    const uint8_t *levels = bq_levels(format.packing);
    for (int column = 0; levels && column < columns; column++) out->codes[column] = levels[out->codes[column]];
}

// Both products are exact: 11 bits times 8.

float bq_group_scale(const bq_block_row *row, bq_format format, int group) {
    return bq_from_f16(row->scale) * (format.two_level ? row->scale_factors[group] : 1);
}

float bq_group_minimum(const bq_block_row *row, bq_format format, int group) {
    return bq_from_f16(row->minimum) * (format.two_level ? row->minimum_factors[group] : 1);
}
