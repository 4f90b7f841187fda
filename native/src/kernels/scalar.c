// The kernels in plain C, for any CPU. The integer product here is the definition that the others must match.
#define BQ_SCALAR
#include "kernels/scalar_vector.h"

#include "kernels/generic/table.h"

static void int_tile(const bq_int_tile *tile) {
    for (int g = 0; g < tile->groups; g++) {
        const uint8_t *panel = tile->weights + g * bq_panel_group_bytes(tile->group, tile->bits);
        const int8_t *inputs = (const int8_t *)tile->activations + g * bq_tile_group_bytes(tile->group, tile->tokens);
        const bq_group_header *headers = (const bq_group_header *)(inputs + tile->group * tile->tokens);
        for (int row = 0; row < BQ_PANEL_ROWS; row++) {
            int16_t weights[BQ_LARGEST_GROUP];
            for (int column = 0; column < tile->group; column++)
                weights[column] = (int16_t)(bq_panel_code(panel, tile->bits, row, column) - tile->offset);
            float weight_scale = bq_from_f16(bq_read16(panel + 2 * row));
            for (int t = 0; t < tile->tokens; t++) {
                int32_t sum = 0;
                for (int chunk = 0; chunk < tile->group; chunk += BQ_CHUNK_COLUMNS)
                    for (int i = 0; i < BQ_CHUNK_COLUMNS; i++)
                        sum += weights[chunk + i] * inputs[chunk * tile->tokens + t * BQ_CHUNK_COLUMNS + i];
                float *out = tile->out + t * tile->out_pitch + row;
                *out = fmaf((float)sum * weight_scale, headers[t].scale, *out);
            }
        }
    }
}

const bq_kernel_table bq_kernels_scalar = {.name = "scalar", .int_tile = int_tile, GENERIC_KERNELS};
