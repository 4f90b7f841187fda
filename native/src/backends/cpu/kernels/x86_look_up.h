// The ternary product by table look-up, which leaves the multipliers out.
//
// A byte of a panel holds four codes of one row. For those four columns, a table has the sum that each of the 81
// possible bytes stands for, for a token in each 16-bit lane of a register. One load and one addition then do twice the
// multiply-adds of a dot instruction. A group's sum is the same integer, and cannot overflow.
//
// The set supplies `shorts`, a register of such lanes. A pass builds the tables of 32 columns, and takes all rows of
// the band through them.
#pragma once

#include "backends/cpu/kernels/kernels.h"

enum {
    PASS_CHUNKS = 2,
    PASS_TABLES = 4 * PASS_CHUNKS,
    PASS_COLUMNS = PASS_CHUNKS * BQ_CHUNK_COLUMNS,
    REGISTER_TOKENS = sizeof(shorts) / sizeof(int16_t),
    MOST_REGISTERS = BQ_LOOK_UP_TOKENS / REGISTER_TOKENS, // which fill a line
    PASS_BYTES = PASS_CHUNKS * BQ_QUAD_BYTES,             // of a panel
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

static void build_tables(bq_look_up_buffers *buffers, const token_inputs *inputs, int first_chunk, int registers) {
    for (int chunk = 0; chunk < PASS_CHUNKS; chunk++)
        for (int r = 0; r < registers; r++) {
            shorts columns[BQ_CHUNK_COLUMNS];
            transpose_chunk(columns, inputs + r * REGISTER_TOKENS, first_chunk + chunk);
            for (int byte = 0; byte < 4; byte++)
                build_table(entry_at(buffers, (4 * chunk + byte) * registers + r, 0), columns + byte);
        }
}

// Adds the entries that one row's codes pick.
BQ_INLINE void add_entries(shorts *sums, bq_look_up_buffers *buffers, const uint8_t *codes, int registers) {
    BQ_UNROLL for (int table = 0; table < PASS_TABLES; table++) {
        const uint64_t four_bytes = bq_read32(codes + table / 4 * BQ_QUAD_BYTES);
        size_t offset = (four_bytes >> table % 4 * 8 & 0xFF) * BQ_CACHE_LINE;
        BQ_KEEP("+r", offset);
        BQ_UNROLL for (int r = 0; r < registers; r++) {
            sums[r] += *entry_at(buffers, table * registers + r, offset);
            if (table) BQ_KEEP("+v", sums[r]);
        }
    }
}

BQ_INLINE void add_scaled(float *out, shorts sums, float row_scale, const vec *token_scales) {
    BQ_UNROLL for (int v = 0; v < REGISTER_TOKENS / BQ_LANES; v++, out += BQ_LANES) {
        vec_store(out, vec_fma(vec_mul(vec_from_shorts(sums, v), vec_set(row_scale)), token_scales[v], vec_load(out)));
    }
}

// `block_at` and `codes_at` are the places of the group and of the pass's codes in every panel.
BQ_INLINE void run_pass(const bq_look_up_band *band, size_t block_at, size_t codes_at, const float *scales,
                        pass_kind kind, int registers) {
    bq_look_up_buffers *const buffers = band->buffers;
    shorts *kept = (shorts *)buffers->sums;
    vec token_scales[BQ_LOOK_UP_TOKENS / BQ_LANES];
    BQ_UNROLL for (int v = 0; v < registers * REGISTER_TOKENS / BQ_LANES; v++) token_scales[v] =
        vec_load(scales + v * BQ_LANES);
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
        _Pragma("GCC unroll 1") for (size_t row = 0; row < BQ_PANEL_ROWS; row++) {
            shorts sums[MOST_REGISTERS];
            BQ_UNROLL for (int r = 0; r < registers; r++) sums[r] = kind == FIRST_PASS ? (shorts){0} : kept[r];
            add_entries(sums, buffers, codes + 4 * row, registers);
            BQ_UNROLL for (int r = 0; r < registers; r++, kept++, out += REGISTER_TOKENS) {
                if (kind == LAST_PASS)
                    add_scaled(out, sums[r], row_scales[row], token_scales + r * REGISTER_TOKENS / BQ_LANES);
                else
                    *kept = sums[r];
            }
        }
    }
}

// Each is a function, since the compiler allocates registers badly in a large one.
#define PASS(kind, registers)                                                                                          \
    static void kind##_##registers(const bq_look_up_band *band, size_t block_at, size_t codes_at,                      \
                                   const float *scales) {                                                              \
        run_pass(band, block_at, codes_at, scales, kind, registers);                                                   \
    }
#define PASSES(registers) PASS(FIRST_PASS, registers) PASS(MIDDLE_PASS, registers) PASS(LAST_PASS, registers)
PASSES(1)
PASSES(MOST_REGISTERS)

static void (*const passes[2][3])(const bq_look_up_band *, size_t, size_t, const float *) = {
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
        float scales[BQ_LOOK_UP_TOKENS];
        find_inputs(band, group, inputs, scales);
        for (int pass = 0; pass < pass_count; pass++) {
            const pass_kind kind = !pass ? FIRST_PASS : pass + 1 < pass_count ? MIDDLE_PASS : LAST_PASS;
            const size_t block_at = group * block_bytes;
            build_tables(band->buffers, inputs, pass * PASS_CHUNKS, registers);
            passes[registers - 1][kind](band, block_at, block_at + BQ_PANEL_SCALE_BYTES + pass * PASS_BYTES, scales);
        }
    }
    for (int p = 0; p < band->panel_count; p++) transpose_outputs(band->buffers->out[p], registers * REGISTER_TOKENS);
}
