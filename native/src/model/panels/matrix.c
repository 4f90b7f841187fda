#include "model/panels/matrix.h"

#include "core/numbers.h"
#include "model/panels/file_types.h"

size_t bq_type_bytes(bq_type type, size_t weights) {
    return weights / bq_file_type_of(type)->weights * bq_file_type_of(type)->bytes;
}

uint64_t bq_stored_bytes(const bq_tensor *tensor) {
    const bq_file_type *type = bq_file_type_of(tensor->type);
    if (!type || tensor->columns % type->weights) return 0;
    return bq_type_bytes(tensor->type, (size_t)tensor->rows * tensor->columns);
}

float bq_stored_float(bq_type type, const uint8_t *data, size_t index) {
    if (type == BQ_F32) return bq_float_from_bits(bq_read32(data + 4 * index));
    uint16_t half = bq_read16(data + 2 * index);
    return type == BQ_F16 ? bq_from_f16(half) : bq_from_bf16(half);
}

bq_matrix bq_integer_layout(const bq_tensor *tensor, bq_format format) {
    return (bq_matrix){.panel_bytes = tensor->columns / bq_block_columns(format) * bq_block_bytes(format),
                       .rows = tensor->rows,
                       .columns = tensor->columns,
                       .format = format};
}

bq_matrix bq_matrix_layout(const bq_tensor *tensor) {
    const bq_format format = bq_file_type_of(tensor->type)->format;
    if (format.packing) return bq_integer_layout(tensor, format);
    if (tensor->to_q8) return bq_integer_layout(tensor, BQ_Q8_FORMAT);
    static const bq_element elements[] = {
        [BQ_F32] = BQ_ELEMENT_F32, [BQ_F16] = BQ_ELEMENT_F16, [BQ_BF16] = BQ_ELEMENT_BF16};
    return (bq_matrix){.panel_bytes = bq_type_bytes(tensor->type, (size_t)tensor->columns * BQ_PANEL_ROWS),
                       .rows = tensor->rows,
                       .columns = tensor->columns,
                       .element = elements[tensor->type]};
}

uint64_t bq_matrix_bytes(const bq_tensor *tensor) {
    return bq_matrix_layout(tensor).panel_bytes * bq_panel_count(tensor->rows);
}

void bq_matrix_row(const bq_matrix *matrix, int row, float *out) {
    const bq_format format = matrix->format;
    const uint8_t *panel = matrix->panels + row / BQ_PANEL_ROWS * matrix->panel_bytes;
    row %= BQ_PANEL_ROWS;
    if (!format.packing) {
        static const bq_type types[] = {
            [BQ_ELEMENT_F32] = BQ_F32, [BQ_ELEMENT_F16] = BQ_F16, [BQ_ELEMENT_BF16] = BQ_BF16};
        for (int column = 0; column < matrix->columns; column++)
            out[column] = bq_stored_float(types[matrix->element], panel, column * BQ_PANEL_ROWS + row);
        return;
    }
    for (const uint8_t *block = panel; block < panel + matrix->panel_bytes; block += bq_block_bytes(format)) {
        bq_block_row plain;
        bq_block_read(&plain, block, format, row);
        for (int g = 0; g * format.group < bq_block_columns(format); g++, out += format.group) {
            const float scale = bq_group_scale(&plain, format, g);
            const uint8_t *codes = plain.codes + g * format.group;
            for (int i = 0; i < format.group; i++) out[i] = (float)(codes[i] - format.offset) * scale;
            if (!format.minima) continue;
            const float minimum = bq_group_minimum(&plain, format, g);
            for (int i = 0; i < format.group; i++) out[i] += minimum;
        }
    }
}
