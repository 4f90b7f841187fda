// The ternary product by table look-up.
//
// A byte of a panel holds four codes of one row. For those four columns, a table has the sum that each of the 81
// possible bytes stands for, for a token in each 16-bit lane of a register. One load and one addition then do twice the
// multiply-adds of a dot instruction. A group's sum is the same integer, and cannot overflow.
//
// The set supplies `shorts`, a register of such lanes. A pass builds the tables of 32 columns, and takes all rows of
// the band through them. That keeps the load ports busy and leaves the multipliers idle, so a set with a dot
// instruction gives it the last DOT_BYTES of a row's eight bytes. Their activations stay in registers for the whole
// pass.
#pragma once

#include "backends/cpu/kernels/generic/math.h"
#include "backends/cpu/kernels/kernels.h"

enum {
    PASS_CHUNKS = 2,
    PASS_TABLES = 4 * PASS_CHUNKS - DOT_BYTES,
    PASS_COLUMNS = PASS_CHUNKS * BQ_CHUNK_COLUMNS,
    REGISTER_TOKENS = sizeof(shorts) / sizeof(int16_t),
    MOST_REGISTERS = BQ_LOOK_UP_TOKENS / REGISTER_TOKENS, // which fill a line
    PASS_BYTES = PASS_CHUNKS * BQ_QUAD_BYTES,             // of a panel
    MOST_DOT_BYTES = 4,
    ROWS_IN_STEP = DOT_BYTES ? 2 : 1, // one row's dot instructions would wait for one another
};

typedef enum { FIRST_PASS, MIDDLE_PASS, LAST_PASS } pass_kind;

// Where a line has room for two registers, it holds an entry of two tables, or of one for twice the tokens.
BQ_INLINE shorts *entry_at(bq_look_up_buffers *buffers, int table, size_t line_offset) {
    return (shorts *)(buffers->tables[table / MOST_REGISTERS] + line_offset) + table % MOST_REGISTERS;
}

// The place of a token's lane. Even lanes hold a register's first half of the tokens, and odd lanes the others.
BQ_INLINE int lane_token(int lane) { return lane / 2 + lane % 2 * REGISTER_TOKENS / 2; }

typedef struct {
    const uint8_t *chunk; // the token's first in the group
    size_t chunk_pitch;
} token_inputs;

// Finds each token's part of a group, and its scale. The last token also stands in for those that are missing.
BQ_INLINE void find_inputs(const bq_look_up_band *band, int group, token_inputs *inputs, float *scales) {
    const size_t row_bytes = band->groups * bq_tile_group_bytes(band->group, 1);
    for (int t = 0; t < BQ_LOOK_UP_TOKENS; t++) {
        const int token = bq_min(band->first_token + t, band->all_tokens - 1), place = token % BQ_TILE_TOKENS;
        const int tokens = bq_min(BQ_TILE_TOKENS, band->all_tokens - (token - place));
        const uint8_t *tile =
            band->activations + (token - place) * row_bytes + group * bq_tile_group_bytes(band->group, tokens);
        inputs[t] = (token_inputs){tile + place * BQ_CHUNK_COLUMNS, tokens * BQ_CHUNK_COLUMNS};
        // Each tile's next group is prefetched once.
        const size_t group_bytes = bq_tile_group_bytes(band->group, tokens);
        for (size_t line = 0; (t == 0 || (!place && token == band->first_token + t)) && line < group_bytes;
             line += BQ_CACHE_LINE)
            __builtin_prefetch(tile + group_bytes + line, 0, 2);
        scales[t] = ((const bq_group_header *)(tile + band->group * tokens))[place].scale;
    }
}

// Turns one chunk of a register's tokens into a register for each column.
BQ_INLINE void transpose_chunk(shorts *columns, const token_inputs *inputs, int chunk) {
    __m128i parts[REGISTER_TOKENS / BQ_LANES][BQ_CHUNK_COLUMNS];
    BQ_UNROLL for (int part = 0; part < REGISTER_TOKENS / BQ_LANES; part++) {
        __m128i spare[BQ_LANES], *const rows[2] = {parts[part], spare};
        BQ_UNROLL for (int lane = 0; lane < BQ_LANES; lane++) {
            const token_inputs own = inputs[lane_token(part * BQ_LANES + lane)];
            rows[0][lane] = _mm_loadu_si128((const void *)(own.chunk + chunk * own.chunk_pitch));
        }
        BQ_UNROLL for (int round = 0; round < 4; round++) {
            const __m128i *from = rows[round % 2];
            BQ_UNROLL for (int i = 0; i < 8; i++) {
                rows[!(round % 2)][2 * i] = _mm_unpacklo_epi8(from[i], from[i + 8]);
                rows[!(round % 2)][2 * i + 1] = _mm_unpackhi_epi8(from[i], from[i + 8]);
            }
        }
    }
    BQ_UNROLL for (int i = 0; i < BQ_CHUNK_COLUMNS; i++) {
        columns[i] = shorts_from_bytes(parts[0][i], parts[REGISTER_TOKENS / BQ_LANES - 1][i]);
    }
}

BQ_INLINE shorts add_times_trit(shorts sum, shorts column, int code) {
    if (code == 0) sum -= column;
    if (code == 2) sum += column;
    return sum;
}

// A byte's codes belong to every fourth column, from `columns` on.
BQ_INLINE void build_table(shorts *table, const shorts *columns) {
    const shorts zero = {0};
    shorts lows[9];
    BQ_UNROLL for (int i = 0; i < 9; i++) {
        lows[i] = add_times_trit(add_times_trit(zero, columns[0], i % 3), columns[4], i / 3);
    }
    BQ_UNROLL for (int h = 0; h < 9; h++) {
        const shorts high = add_times_trit(add_times_trit(zero, columns[8], h % 3), columns[12], h / 3);
        BQ_UNROLL for (int i = 0; i < 9; i++) {
            table[MOST_REGISTERS * (i % 3 | i / 3 << 2 | h % 3 << 4 | h / 3 << 6)] = high + lows[i];
        }
    }
}

// The activations of the bytes that are multiplied. A 32-bit lane stands for two tokens, in its low and high half.
typedef struct {
    words low[MOST_DOT_BYTES], high[MOST_DOT_BYTES];
    // Takes off the codes' offset. Its low halves also get 2^15, so that their sums never borrow from the high ones. A
    // group's passes are even in number, so those cancel.
    words start;
} dot_inputs;

BQ_INLINE const shorts *columns_of(const shorts *columns, int byte) {
    return columns + byte / 4 * BQ_CHUNK_COLUMNS + byte % 4;
}

BQ_INLINE void set_dot_inputs(dot_inputs *dots, const shorts *columns) {
    shorts start = (shorts)((words){0} + 0x8000);
    EACH_OF (d, DOT_BYTES) {
        const shorts *x = columns_of(columns, PASS_TABLES + d);
        const words first = (words)((x[0] & 0xFF) | x[4] << 8), last = (words)((x[8] & 0xFF) | x[12] << 8);
        dots->low[d] = (first & 0xFFFF) | last << 16, dots->high[d] = first >> 16 | (last & 0xFFFF0000);
        start -= x[0] + x[4] + x[8] + x[12];
    }
    dots->start = (words)start;
}

// What a pass needs beside its tables. The places are those of its group and of its codes in every panel.
typedef struct {
    size_t block_at, codes_at;
    float scales[BQ_LOOK_UP_TOKENS];
    dot_inputs dots;
} pass_inputs;

static void begin_pass(bq_look_up_buffers *buffers, dot_inputs *dots, const token_inputs *inputs, int pass,
                       int registers) {
    for (int r = 0; r < registers; r++) {
        shorts columns[PASS_COLUMNS];
        for (int chunk = 0; chunk < PASS_CHUNKS; chunk++)
            transpose_chunk(columns + chunk * BQ_CHUNK_COLUMNS, inputs + r * REGISTER_TOKENS,
                            pass * PASS_CHUNKS + chunk);
        for (int byte = 0; byte < PASS_TABLES; byte++)
            build_table(entry_at(buffers, byte * registers + r, 0), columns_of(columns, byte));
        if (DOT_BYTES) set_dot_inputs(dots, columns);
    }
}

// A byte's four codes, each in a byte of its own.
#define SPREAD(byte) (((byte) | (byte) << 6 | (byte) << 12 | (byte) << 18) & 0x03030303)
#define SPREAD_4(first) SPREAD(first), SPREAD(first + 1), SPREAD(first + 2), SPREAD(first + 3)
#define SPREAD_16(first) SPREAD_4(first), SPREAD_4(first + 4), SPREAD_4(first + 8), SPREAD_4(first + 12)
#define SPREAD_64(first) SPREAD_16(first), SPREAD_16(first + 16), SPREAD_16(first + 32), SPREAD_16(first + 48)
static const uint32_t spread_codes[] = {SPREAD_64(0), SPREAD_64(64), SPREAD_64(128)};

BQ_INLINE size_t byte_of(const uint32_t *codes, int byte) { return (uint64_t)codes[byte / 4] >> byte % 4 * 8 & 0xFF; }

// The same times a cache line. With BMI2 a rotation needs no copy, which leaves two instructions.
BQ_INLINE size_t line_of(const uint32_t *codes, int byte) {
#ifndef __BMI2__
    return byte_of(codes, byte) * BQ_CACHE_LINE;
#else
    const int right = (byte % 4 * 8 - __builtin_ctz(BQ_CACHE_LINE)) & 31;
    uint32_t turned = codes[byte / 4] >> right | codes[byte / 4] << (32 - right);
    BQ_KEEP("+r", turned);
    return turned & 0xFF * BQ_CACHE_LINE;
#endif
}

typedef shorts row_sums[ROWS_IN_STEP][MOST_REGISTERS];

// Adds what the codes of the next rows stand for.
BQ_INLINE void add_rows(row_sums sums, bq_look_up_buffers *buffers, const dot_inputs *dots, const uint8_t *lanes,
                        int registers) {
    uint32_t codes[ROWS_IN_STEP][PASS_CHUNKS];
    words low[ROWS_IN_STEP], high[ROWS_IN_STEP];
    BQ_KEEP("+r", buffers); // or each table takes a register
    EACH_OF (row, ROWS_IN_STEP) {
        EACH_OF (chunk, PASS_CHUNKS) {
            codes[row][chunk] = bq_read32(lanes + chunk * BQ_QUAD_BYTES + 4 * row);
            BQ_KEEP("+r", codes[row][chunk]);
        }
        low[row] = dots->start, high[row] = (words){0};
    }
    EACH_OF (table, PASS_TABLES)
        EACH_OF (row, ROWS_IN_STEP) {
            if (table < DOT_BYTES) {
                const words four = (words){0} + spread_codes[byte_of(codes[row], PASS_TABLES + table)];
                low[row] = dot_quads(low[row], four, dots->low[table]);
                high[row] = dot_quads(high[row], four, dots->high[table]);
                BQ_KEEP("+v", low[row]);
                BQ_KEEP("+v", high[row]);
            }
            size_t offset = line_of(codes[row], table);
            BQ_KEEP("+r", offset);
            EACH_OF (r, registers) {
                sums[row][r] += *entry_at(buffers, table * registers + r, offset);
                if (table) BQ_KEEP("+v", sums[row][r]);
            }
        }
    EACH_OF (row, ROWS_IN_STEP)
        if (DOT_BYTES) sums[row][0] += (shorts)(low[row] + (high[row] << 16));
}

BQ_INLINE void add_scaled(float *out, shorts sums, float row_scale, const vec *token_scales) {
    BQ_UNROLL for (int v = 0; v < REGISTER_TOKENS / BQ_LANES; v++, out += BQ_LANES) {
        vec_store(out, vec_fma(vec_mul(vec_from_shorts(sums, v), vec_set(row_scale)), token_scales[v], vec_load(out)));
    }
}

BQ_INLINE void run_pass(const bq_look_up_band *band, const pass_inputs *pass, pass_kind kind, int registers) {
    bq_look_up_buffers *const buffers = band->buffers;
    const size_t block_at = pass->block_at, codes_at = pass->codes_at;
    const dot_inputs dots = pass->dots;
    shorts *kept = (shorts *)buffers->sums;
    vec token_scales[BQ_LOOK_UP_TOKENS / BQ_LANES];
    BQ_UNROLL for (int v = 0; v < registers * REGISTER_TOKENS / BQ_LANES; v++) token_scales[v] =
        vec_load(pass->scales + v * BQ_LANES);
    for (int p = 0; p < band->panel_count; p++) {
        // The next panel's codes come from L2 into L1, and this one's for a later pass from memory into L2.
        const uint8_t *codes = band->panels[p] + codes_at, *next = band->panels[bq_min(p + 1, band->panel_count - 1)];
        BQ_UNROLL for (int line = 0; line < PASS_BYTES; line += BQ_CACHE_LINE) {
            __builtin_prefetch(next + codes_at + line);
            __builtin_prefetch(codes + 2 * PASS_BYTES + line, 0, 2);
        }
        if (kind == LAST_PASS) {
            __builtin_prefetch(next + block_at);
            __builtin_prefetch(codes + 3 * PASS_BYTES, 0, 2); // a group's scales take one more line
        }
        float row_scales[BQ_PANEL_ROWS], *out = buffers->out[p];
        for (int row = 0; kind == LAST_PASS && row < BQ_PANEL_ROWS; row += BQ_LANES)
            vec_store(row_scales + row, vec_load_f16(band->panels[p] + block_at + 2 * row));
        _Pragma("GCC unroll 1") for (size_t first = 0; first < BQ_PANEL_ROWS; first += ROWS_IN_STEP) {
            row_sums sums;
            EACH_OF (row, ROWS_IN_STEP)
                EACH_OF (r, registers) sums[row][r] = kind == FIRST_PASS ? (shorts){0} : kept[row * registers + r];
            add_rows(sums, buffers, &dots, codes + 4 * first, registers);
            EACH_OF (row, ROWS_IN_STEP)
                EACH_OF (r, registers) {
                    if (kind == LAST_PASS)
                        add_scaled(out, sums[row][r], row_scales[first + row],
                                   token_scales + r * REGISTER_TOKENS / BQ_LANES);
                    else
                        *kept = sums[row][r];
                    kept++, out += REGISTER_TOKENS;
                }
        }
    }
}

// Each is a function, since the compiler allocates registers badly in a large one.
#define PASS(kind, registers)                                                                                          \
    static void kind##_##registers(const bq_look_up_band *band, const pass_inputs *pass) {                             \
        run_pass(band, pass, kind, registers);                                                                         \
    }
#define PASSES(registers) PASS(FIRST_PASS, registers) PASS(MIDDLE_PASS, registers) PASS(LAST_PASS, registers)
PASSES(1)
PASSES(MOST_REGISTERS)

static void (*const passes[2][3])(const bq_look_up_band *, const pass_inputs *) = {
    {FIRST_PASS_1, MIDDLE_PASS_1, LAST_PASS_1},
    {FIRST_PASS_MOST_REGISTERS, MIDDLE_PASS_MOST_REGISTERS, LAST_PASS_MOST_REGISTERS}};

// From [rows][tokens] to [tokens][rows].
BQ_INLINE void transpose_outputs(float *out, int tokens) {
    float by_row[BQ_PANEL_ROWS * BQ_LOOK_UP_TOKENS];
    memcpy(by_row, out, BQ_PANEL_ROWS * tokens * sizeof *out);
    for (int t = 0; t < tokens; t++)
        BQ_UNROLL for (int row = 0; row < BQ_PANEL_ROWS; row++) out[t * BQ_PANEL_ROWS + row] = by_row[row * tokens + t];
}

static void look_up(const bq_look_up_band *band) {
    const int registers = band->all_tokens - band->first_token > REGISTER_TOKENS ? MOST_REGISTERS : 1;
    const int pass_count = band->group / PASS_COLUMNS;
    const size_t block_bytes = bq_block_bytes((bq_format){.packing = BQ_2_BITS, .group = band->group});
    memset(band->buffers->out, 0, band->panel_count * sizeof *band->buffers->out);
    for (int group = 0; group < band->groups; group++) {
        token_inputs inputs[BQ_LOOK_UP_TOKENS];
        pass_inputs next = {.block_at = group * block_bytes};
        find_inputs(band, group, inputs, next.scales);
        for (int pass = 0; pass < pass_count; pass++) {
            const pass_kind kind = !pass ? FIRST_PASS : pass + 1 < pass_count ? MIDDLE_PASS : LAST_PASS;
            next.codes_at = next.block_at + BQ_PANEL_SCALE_BYTES + pass * PASS_BYTES;
            begin_pass(band->buffers, &next.dots, inputs, pass, registers);
            passes[registers - 1][kind](band, &next);
        }
    }
    for (int p = 0; p < band->panel_count; p++) transpose_outputs(band->buffers->out[p], registers * REGISTER_TOKENS);
}
