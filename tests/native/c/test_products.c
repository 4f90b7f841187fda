// The integer products: every instruction set gives the same bits, and those agree with double precision.
#include "backends/cpu/bands.h"
#include "core/numbers.h"
#include "kernel_checks.h"
#include "model/panels/file_types.h"

typedef enum { RANDOM, LOWEST, HIGHEST, ODD_SCALES, PATTERNS } pattern;

enum { OUT_PITCH = BQ_PANEL_ROWS + 3 };

static int highest_index(bq_packing packing) {
    static const int highest[] = {[BQ_BINARY] = 2,  [BQ_TRITS] = 2,  [BQ_2_BITS] = 3,  [BQ_3_BITS] = 7,
                                  [BQ_4_BITS] = 15, [BQ_FP4] = 15,   [BQ_LEVELS] = 15, [BQ_5_BITS] = 31,
                                  [BQ_6_BITS] = 63, [BQ_BYTES] = 255};
    return highest[packing];
}

static uint16_t make_scale(pattern kind) {
    static const uint16_t odd[] = {0, 0x8000, 1, 0x83FF, 0x0400, 0x7BFF, 0xFBFF}; // zeros, subnormals, the largest
    return kind == ODD_SCALES ? odd[random_bits() % (sizeof odd / sizeof *odd)] : bq_to_f16(random_float(2));
}

static int make_number(pattern kind, int lowest, int highest) {
    return kind == LOWEST ? lowest : kind == HIGHEST ? highest : lowest + (int)(random_bits() % (highest - lowest + 1));
}

// Fills a panel, and gives each weight's two terms: weight = scaled + minimum.
static void make_weights(uint8_t *panel, double *scaled, double *minima, bq_format format, int columns, pattern kind) {
    const int width = bq_block_columns(format);
    const bool shared = bq_shares_factors(format);
    const uint8_t *levels = bq_levels(format.packing);
    for (int first = 0; first < columns; first += width, panel += bq_block_bytes(format))
        for (int r = 0; r < BQ_PANEL_ROWS; r++) {
            bq_block_row row = {.scale = make_scale(kind)};
            row.minimum = make_scale(kind);
            for (int g = 0; g < BQ_MOST_BLOCK_GROUPS; g++) {
                row.scale_factors[g] = (int8_t)make_number(kind, shared ? 0 : -128, shared ? 15 : 127);
                row.minimum_factors[g] = (int8_t)make_number(kind, 0, shared ? 15 : 63);
            }
            for (int i = 0; i < width; i++) {
                row.codes[i] = (uint8_t)make_number(kind, 0, highest_index(format.packing));
                if (format.packing == BQ_BINARY) row.codes[i] = row.codes[i] ? 2 : 0;
                if (format.packing == BQ_FP4 && kind == LOWEST) row.codes[i] = 7; // its largest level
                const int code = levels ? levels[row.codes[i]] : row.codes[i];
                const int g = i / format.group, at = r * columns + first + i;
                scaled[at] = (double)(code - format.offset) * bq_from_f16(row.scale);
                minima[at] = format.minima ? bq_from_f16(row.minimum) : 0;
                if (format.two_level) scaled[at] *= row.scale_factors[g], minima[at] *= row.minimum_factors[g];
            }
            bq_block_write(panel, format, r, &row, 0);
        }
}

// Tokens take turns to be random; at +127, or in every other group at either end; all at -127; and random with every
// other group at zero.
static float make_input(int token, int group_index) {
    switch (token % 4) {
    case 1: return group_index % 2 && random_bits() % 2 ? -3 : 3;
    case 2: return -0x1p-40f;
    default: return token % 4 == 3 && group_index % 2 == 0 ? 0 : random_float(100);
    }
}

// Quantises one token into the tile, and gives the values that the tile then stands for.
static void make_activations(uint8_t *tile, double *values, bq_format format, int columns, int token, int tokens) {
    const size_t group_bytes = bq_tile_group_bytes(format.group, tokens);
    float *x = allocate(columns * sizeof *x);
    for (int i = 0; i < columns; i++) x[i] = make_input(token + tokens, i / format.group);
    ON_EVERY_SET(tile, columns / format.group * group_bytes,
                 k->quantize(tile, token, tokens, x, columns, format.group, format.offset));
    for (int first = 0; first < columns; first += format.group, tile += group_bytes) {
        const bq_group_header header = ((const bq_group_header *)(tile + format.group * tokens))[token];
        int sum = 0, largest = 0;
        for (int i = 0; i < format.group; i++) {
            const int code = (int8_t)tile[(i / BQ_CHUNK_COLUMNS * tokens + token) * BQ_CHUNK_COLUMNS + i % 16];
            sum += code, largest = bq_max(largest, abs(code));
            values[first + i] = (double)code * header.scale;
            // Half a step, and three roundings between the factor and the scale.
            CHECK(fabs(values[first + i] - x[first + i]) <= header.scale * (0.5 + 3 * 127 * ROUNDING));
        }
        CHECK(largest == (x[first] ? 127 : 0));
        CHECK(format.offset ? header.start == BQ_ROUNDER_BITS - format.offset * sum : header.sum == sum);
    }
    free(x);
}

// Each group rounds at most three times, and each rounding is relative to no more than the sum of all magnitudes.
static void check_sum(float got, float before, const double *scaled, const double *minima, const double *x, int columns,
                      int groups) {
    double sum = before, magnitudes = fabs(sum);
    for (int i = 0; i < columns; i++) {
        sum += (scaled[i] + minima[i]) * x[i];
        magnitudes += (fabs(scaled[i]) + fabs(minima[i])) * fabs(x[i]);
    }
    CHECK(fabs(got - sum) <= (groups + 2) * ROUNDING * magnitudes);
}

static void check_tile(const uint8_t *panel, const uint8_t *unpacked, const double *scaled, const double *minima,
                       bq_format format, int columns, int tokens) {
    const int groups = columns / format.group;
    const size_t out_bytes = tokens * OUT_PITCH * sizeof(float);
    uint8_t *activations = allocate(groups * bq_tile_group_bytes(format.group, tokens));
    double *x = allocate(tokens * columns * sizeof *x);
    for (int t = 0; t < tokens; t++) make_activations(activations, x + t * columns, format, columns, t, tokens);

    float *initial = random_floats(tokens * OUT_PITCH, 0x1p-30f), *streamed = copy_of(initial, out_bytes);
    bq_int_tile tile = {.out = streamed,
                        .out_pitch = OUT_PITCH,
                        .weights = panel,
                        .format = format,
                        .activations = activations,
                        .tokens = tokens,
                        .groups = groups,
                        .prefetch = {.bytes = 4096, .stops_at_l2 = tokens % 2}};
    ON_EVERY_SET(streamed, out_bytes, k->int_tile(&tile));
    for (int t = 0; t < tokens; t++)
        for (int r = 0, at = t * OUT_PITCH; r < OUT_PITCH; r++, at++)
            if (r < BQ_PANEL_ROWS)
                check_sum(streamed[at], initial[at], scaled + r * columns, minima + r * columns, x + t * columns,
                          columns, groups);
            else
                CHECK(streamed[at] == initial[at]);

    tile.out = initial, tile.weights = tile.ahead = unpacked, tile.format.packing = bq_unpacked(format.packing);
    ON_EVERY_SET(initial, out_bytes, k->int_tile(&tile));
    CHECK(!memcmp(initial, streamed, out_bytes));
    free(activations), free(x), free(initial), free(streamed);
}

// Panels taken together give what each gives alone. They stand apart, as do their outputs.
static void check_panels(bq_format format, int panels, int tokens, bool cached, bool fresh) {
    const int columns = 2 * bq_block_columns(format), groups = columns / format.group;
    const size_t out_floats = tokens * OUT_PITCH + 5, out_bytes = panels * out_floats * sizeof(float);
    bq_format stored = format;
    if (cached) stored.packing = bq_unpacked(format.packing);
    const size_t pitch = 2 * bq_block_bytes(stored) + 64;
    uint8_t *weights = allocate(panels * pitch), *packed = allocate(2 * bq_block_bytes(format));
    uint8_t *activations = allocate(groups * bq_tile_group_bytes(format.group, tokens));
    double *unused = allocate(BQ_PANEL_ROWS * columns * sizeof *unused);
    for (int t = 0; t < tokens; t++) make_activations(activations, unused, format, columns, t, tokens);

    float *together = random_floats(panels * out_floats, 1), *alone = copy_of(together, out_bytes);
    bq_int_tile tile = {.out_pitch = OUT_PITCH,
                        .format = stored,
                        .activations = activations,
                        .tokens = tokens,
                        .groups = groups,
                        .ahead = cached ? weights : NULL,
                        .ahead_bytes = pitch};
    for (int p = 0; p < panels; p++) {
        tile.out = alone + p * out_floats, tile.weights = weights + p * pitch;
        make_weights(stored.packing == format.packing ? weights + p * pitch : packed, unused, unused, format, columns,
                     RANDOM);
        if (stored.packing != format.packing) bq_kernels()->unpack(weights + p * pitch, packed, format, 2);
        for (int t = 0; fresh && t < tokens; t++) memset(tile.out + t * OUT_PITCH, 0, BQ_PANEL_ROWS * sizeof(float));
        bq_kernels()->int_tile(&tile);
    }
    tile.out = together, tile.weights = weights, tile.fresh = fresh;
    tile.panels = panels, tile.panel_pitch = pitch, tile.out_panel_pitch = out_floats;
    ON_EVERY_SET(together, out_bytes, k->int_tile(&tile));
    CHECK(!memcmp(together, alone, out_bytes));
    free(weights), free(packed), free(activations), free(unused), free(together), free(alone);
}

// The definition of a large batch's product for one panel: the scalar kernel, a tile at a time. Fills `tiles` too.
static float *expected_sums(uint8_t *tiles, const uint8_t *panel, const float *x, const float *initial,
                            bq_format format, int columns, int tokens) {
    const bq_kernel_table *scalar = bq_kernels_named("scalar");
    const int groups = columns / format.group;
    float *out = copy_of(initial, tokens * BQ_PANEL_ROWS * sizeof *out);
    for (int first = 0; first < tokens; first += BQ_TILE_TOKENS) {
        const int count = bq_min(BQ_TILE_TOKENS, tokens - first);
        uint8_t *tile = tiles + groups * bq_tile_group_bytes(format.group, first);
        for (int t = 0; t < count; t++)
            scalar->quantize(tile, t, count, x + (first + t) * columns, columns, format.group, format.offset);
        scalar->int_tile(&(bq_int_tile){.out = out + first * BQ_PANEL_ROWS,
                                        .out_pitch = BQ_PANEL_ROWS,
                                        .weights = panel,
                                        .format = format,
                                        .activations = tile,
                                        .tokens = count,
                                        .groups = groups});
    }
    return out;
}

static float *make_batch(bq_format format, int columns, int tokens) {
    float *x = allocate(tokens * columns * sizeof *x);
    for (int i = 0; i < tokens * columns; i++) x[i] = make_input(i / columns, i % columns / format.group);
    return x;
}

static void check_long_tile(const bq_kernel_table *k, bq_format format, pattern kind, int tokens) {
    const int columns = format.two_level || tokens % 2 ? BQ_LARGEST_BLOCK : bq_min(3 * format.group, BQ_LARGEST_BLOCK);
    const int groups = columns / format.group;
    uint8_t *panel = allocate(columns / bq_block_columns(format) * bq_block_bytes(format));
    uint8_t *tiles = allocate(groups * bq_tile_group_bytes(format.group, tokens));
    const size_t batch_bytes = bq_ceil_div(tokens, BQ_LONG_TOKENS) * groups * bq_long_group_bytes(format);
    uint8_t *batch = memset(allocate(batch_bytes), 0x7F, batch_bytes); // the padding is stale
    double *unused = allocate(BQ_PANEL_ROWS * columns * sizeof *unused);
    make_weights(panel, unused, unused, format, columns, kind);
    float *x = make_batch(format, columns, tokens), *out = random_floats(tokens * BQ_PANEL_ROWS, 0x1p-30f);
    const bool fresh = tokens % 3 == 0;
    float *zeros = allocate(tokens * BQ_PANEL_ROWS * sizeof *zeros);
    float *expected = expected_sums(tiles, panel, x, fresh ? zeros : out, format, columns, tokens);
    for (int t = 0; t < tokens; t++)
        k->quantize_long(batch + t / BQ_LONG_TOKENS * groups * bq_long_group_bytes(format), t % BQ_LONG_TOKENS,
                         x + t * columns, columns, format);
    k->long_tile(&(bq_long_tile){out, BQ_PANEL_ROWS, panel, format, batch, tokens, groups, groups, panel, 64, fresh});
    CHECK(!memcmp(out, expected, tokens * BQ_PANEL_ROWS * sizeof *out));
    free(panel), free(tiles), free(batch), free(unused), free(x), free(out), free(zeros), free(expected);
}

static void check_look_up(const bq_kernel_table *k, bq_format format, pattern kind, int tokens) {
    enum { PANELS = 3, GROUPS = 3 };
    const int columns = GROUPS * format.group;
    const size_t block_bytes = bq_block_bytes(format);
    static bq_look_up_buffers buffers;
    uint8_t *tiles = allocate(GROUPS * bq_tile_group_bytes(format.group, tokens)), *panels[PANELS];
    float *x = make_batch(format, columns, tokens), *zeros = allocate(tokens * BQ_PANEL_ROWS * sizeof *zeros);
    float *expected[PANELS];
    bq_look_up_band band = {&buffers, {0}, PANELS, format.group, GROUPS, tiles, 0, tokens};
    for (int p = 0; p < PANELS; p++) {
        band.panels[p] = panels[p] = allocate(GROUPS * block_bytes);
        for (int i = 0; i < GROUPS * BQ_PANEL_ROWS; i++) {
            bq_block_row row = {.scale = make_scale(kind)};
            for (int c = 0; c < format.group; c++) row.codes[c] = (uint8_t)make_number(kind, 0, 2);
            bq_block_write(panels[p] + i / BQ_PANEL_ROWS * block_bytes, format, i % BQ_PANEL_ROWS, &row, 0);
        }
        expected[p] = expected_sums(tiles, panels[p], x, zeros, format, columns, tokens);
    }
    for (; band.first_token < tokens; band.first_token += BQ_LOOK_UP_TOKENS) {
        const size_t bytes = bq_min(BQ_LOOK_UP_TOKENS, tokens - band.first_token) * BQ_PANEL_ROWS * sizeof(float);
        memset(&buffers, 0x7F, sizeof buffers);
        k->look_up(&band);
        for (int p = 0; p < PANELS; p++)
            CHECK(!memcmp(buffers.out[p], expected[p] + band.first_token * BQ_PANEL_ROWS, bytes));
    }
    for (int p = 0; p < PANELS; p++) free(panels[p]), free(expected[p]);
    free(tiles), free(x), free(zeros);
}

static void check_large_batches(bq_format format, pattern kind) {
    static const int counts[] = {13, 16, 17, 30, 32, 33, 51};
    const bq_kernel_table *k;
    for (int set = 0; (k = instruction_set(set)); set++)
        for (size_t i = 0; i < (kind == RANDOM ? sizeof counts / sizeof *counts : 3); i++) {
            if (bq_takes_long_tiles(k, format, counts[i])) check_long_tile(k, format, kind, counts[i]);
            if (k->look_up && format.packing == BQ_2_BITS && !format.minima) check_look_up(k, format, kind, counts[i]);
        }
}

// Look-ups are chosen where their bands keep the threads busy, and a band never outgrows its buffers.
static void check_bands(void) {
    CHECK(!bq_best_bands(160, BQ_TILE_TOKENS, 2, 16) && bq_best_bands(160, BQ_TILE_TOKENS + 1, 2, 16) == 4);
    CHECK(bq_best_bands(160, 256, 2, 16) == 3 && bq_best_bands(160, 256, 64, 16) == 8);
    CHECK(!bq_best_bands(160, 16, 64, 16) && !bq_best_bands(2, 256, 2, 16) && !bq_best_bands(0, 256, 2, 16));
    CHECK(!bq_best_bands(160, 16, 2, 32) && bq_best_bands(160, 24, 2, 32) == 4);
    for (int i = 0; i < 2000; i++) {
        const int panels = 1 + random_bits() % 300, tokens = 1 + random_bits() % 300;
        const int bands = bq_best_bands(panels, tokens, 1 + random_bits() % 100, 16 << i % 2);
        CHECK(!bands || (bands <= panels && bq_ceil_div(panels, bands) <= BQ_LOOK_UP_PANELS));
    }
}

static void check_format(bq_format format, pattern kind) {
    // Past one piece of 256 columns, and where blocks allow, not a whole number of them.
    const int blocks = BQ_LARGEST_BLOCK / bq_block_columns(format) + 1, columns = blocks * bq_block_columns(format);
    uint8_t *panel = allocate(blocks * bq_block_bytes(format));
    double *scaled = allocate(BQ_PANEL_ROWS * columns * sizeof *scaled);
    double *minima = allocate(BQ_PANEL_ROWS * columns * sizeof *minima);
    make_weights(panel, scaled, minima, format, columns, kind);

    bq_format wide = format;
    wide.packing = bq_unpacked(format.packing);
    const size_t wide_bytes = blocks * bq_block_bytes(wide);
    uint8_t *unpacked = format.packing == BQ_BYTES ? copy_of(panel, wide_bytes) : allocate(wide_bytes);
    if (format.packing != BQ_BYTES) ON_EVERY_SET(unpacked, wide_bytes, k->unpack(unpacked, panel, format, blocks));

    // Every shape is a kernel of its own. Extreme values need only a few, of each kind.
    for (int tokens = 1; tokens <= BQ_TILE_TOKENS; tokens++)
        if (kind == RANDOM || tokens <= 2 || tokens == 4 || tokens == 7)
            check_tile(panel, unpacked, scaled, minima, format, columns, tokens);
    free(panel), free(unpacked), free(scaled), free(minima);
}

int main(void) {
    for (bq_type type = BQ_Q8_0; bq_file_type_of(type); type++) {
        const bq_format format = bq_file_type_of(type)->format;
        for (pattern kind = RANDOM; kind < PATTERNS; kind++)
            check_format(format, kind), check_large_batches(format, kind);
        check_panels(format, 4, 1, false, false), check_panels(format, 3, 7, false, true);
        check_panels(format, 2, 11, true, true), check_panels(format, 3, 2, true, false);
    }
    for (int tokens = 1; tokens <= BQ_TILE_TOKENS; tokens++) // long groups have kernels for two panels
        check_panels(bq_file_type_of(BQ_PQ2_0)->format, 4, tokens, true, tokens % 2);
    check_bands();
    return 0;
}
