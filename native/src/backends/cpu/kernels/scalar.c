// The kernels in plain C, for any CPU. The integer product here is the definition that the others must match.
#define BQ_SCALAR
#include "backends/cpu/kernels/scalar_vector.h"

#include "backends/cpu/kernels/generic/float_tile.h"
#include "backends/cpu/kernels/generic/table.h"
#include "model/panels/block.h"

// Group `g` of a block's row, times each token of one group of the activations.
static void add_group(const bq_int_tile *tile, float *out, const bq_block_row *row, int g, const int8_t *inputs) {
    const bq_format format = tile->format;
    const bq_group_header *headers = (const bq_group_header *)(inputs + format.group * tile->tokens);
    const float scale = bq_group_scale(row, format, g);
    int16_t weights[BQ_LARGEST_GROUP];
    for (int i = 0; i < format.group; i++) weights[i] = (int16_t)(row->codes[g * format.group + i] - format.offset);
    for (int t = 0; t < tile->tokens; t++, out += tile->out_pitch) {
        int32_t n = 0;
        for (int chunk = 0; chunk < format.group; chunk += BQ_CHUNK_COLUMNS)
            for (int i = 0; i < BQ_CHUNK_COLUMNS; i++)
                n += weights[chunk + i] * inputs[chunk * tile->tokens + t * BQ_CHUNK_COLUMNS + i];
        float product = (float)n * scale;
        if (format.minima) product = fmaf(bq_group_minimum(row, format, g), headers[t].sum, product);
        *out = fmaf(product, headers[t].scale, *out);
    }
}

static void add_panel(const bq_int_tile *tile, float *out, const uint8_t *block) {
    const int block_groups = bq_block_columns(tile->format) / tile->format.group;
    const size_t input_bytes = bq_tile_group_bytes(tile->format.group, tile->tokens);
    for (int t = 0; tile->fresh && t < tile->tokens; t++)
        memset(out + t * tile->out_pitch, 0, BQ_PANEL_ROWS * sizeof *out);
    for (int first = 0; first < tile->groups; first += block_groups, block += bq_block_bytes(tile->format))
        for (int r = 0; r < BQ_PANEL_ROWS; r++) {
            bq_block_row row;
            bq_block_read(&row, block, tile->format, r);
            for (int g = 0; g < block_groups; g++)
                add_group(tile, out + r, &row, g, (const int8_t *)tile->activations + (first + g) * input_bytes);
        }
}

static void int_tile(const bq_int_tile *tile) {
    for (int p = 0; p < bq_max(tile->panels, 1); p++)
        add_panel(tile, tile->out + p * tile->out_panel_pitch, tile->weights + p * tile->panel_pitch);
}

static void unpack(uint8_t *out, const uint8_t *panel, bq_format format, int blocks) {
    bq_format wide = format;
    wide.packing = bq_unpacked(format.packing);
    for (; blocks; blocks--, panel += bq_block_bytes(format), out += bq_block_bytes(wide))
        for (int r = 0; r < BQ_PANEL_ROWS; r++) {
            bq_block_row row;
            bq_block_read(&row, panel, format, r);
            bq_block_write(out, wide, r, &row, 0);
        }
}

const bq_kernel_table bq_kernels_scalar = {.name = "scalar", GENERIC_KERNELS, .float_tile = float_tile};
