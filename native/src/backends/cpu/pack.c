#include "backends/cpu/pack.h"

#include <stdatomic.h>

#include "core/numbers.h"
#include "model/panels/file_types.h"

typedef struct {
    const bq_tensor *tensor;
    const uint8_t *data;
    const bq_matrix *matrix;
    _Atomic bool scales_differ, has_code_3;
} packing;

// The same stretch of columns in up to 32 rows of a file: whole blocks, of both the file and the panel.
typedef struct {
    bq_type type;
    const uint8_t *first;
    size_t row_bytes;
    int rows, columns;
} stretch;

static void move_floats(uint8_t *out, stretch from) {
    for (int row = 0; row < from.rows; row++)
        if (from.type == BQ_F32)
            memcpy(out + 4 * row, from.first + row * from.row_bytes, 4);
        else
            memcpy(out + 2 * row, from.first + row * from.row_bytes, 2);
}

// Q2_0 and PQ2_0 keep four neighbours in a byte, and panels in four bytes. That is a 4 x 4 transpose of 2-bit cells,
// far quicker than going through bytes, and the largest files are of these types.
static void move_two_bit_codes(uint8_t *out, stretch from) {
    const int block_chunks = bq_file_type_of(from.type)->weights / BQ_CHUNK_COLUMNS;
    uint32_t *const lines = (uint32_t *)(out + BQ_PANEL_SCALE_BYTES);
    const int chunks = from.columns / BQ_CHUNK_COLUMNS;
    for (int row = 0; row < from.rows; row++) {
        const uint8_t *source = from.first + row * from.row_bytes;
        memcpy(out + 2 * row, source, 2);
        for (int chunk = 0; chunk < chunks; chunk += 4, source += 16) {
            if (!(chunk & (block_chunks - 1))) source += 2; // a block's scale
            for (int i = 0; i < 4; i++) lines[(chunk + i) * BQ_PANEL_ROWS + row] = bq_read32(source + 4 * i);
        }
    }
    for (int i = 0; i < chunks * BQ_PANEL_ROWS; i++) { // a loop of its own, so that it is vectorised
        uint32_t cells = lines[i], moved = (cells ^ cells >> 6) & 0x00CC00CC;
        cells ^= moved ^ moved << 6;
        moved = (cells ^ cells >> 12) & 0x0000F0F0;
        lines[i] = cells ^ moved ^ moved << 12;
    }
}

static void convert_blocks(uint8_t *out, bq_format format, stretch from) {
    const bq_file_type *type = bq_file_type_of(from.type);
    const size_t block_bytes = bq_block_bytes(format);
    for (int row = 0; row < from.rows; row++) {
        const uint8_t *source = from.first + row * from.row_bytes;
        bq_block_row plain;
        if (type->read) {
            type->read(&plain, source);
        } else {
            float values[BQ_Q8_GROUP];
            for (int i = 0; i < BQ_Q8_GROUP; i++) values[i] = bq_stored_float(from.type, source, i);
            bq_round_to_q8(&plain, values);
        }
        uint8_t *block = out;
        for (int first = 0; first < from.columns; first += bq_block_columns(format), block += block_bytes)
            bq_block_write(block, format, row, &plain, first);
    }
}

static bool may_be_ternary(bq_format format) { return format.packing == BQ_2_BITS && format.offset == 1; }

static bool has_code_3(const uint8_t *panel, const bq_matrix *matrix) {
    const size_t block_bytes = bq_block_bytes(matrix->format);
    uint8_t both_bits = 0;
    for (const uint8_t *block = panel; block < panel + matrix->panel_bytes; block += block_bytes)
        for (size_t i = BQ_PANEL_SCALE_BYTES; i < block_bytes; i++) both_bits |= block[i] & block[i] >> 1;
    return both_bits & 0x55;
}

static void pack_panels(void *context, int begin, int end, int thread) {
    (void)thread;
    packing *job = context;
    const bq_matrix matrix = *job->matrix;
    const bq_type type = job->tensor->type;
    const int columns = bq_max(bq_file_type_of(type)->weights, bq_block_columns(matrix.format));
    const size_t row_bytes = bq_type_bytes(type, matrix.columns), step = bq_type_bytes(type, columns);
    const size_t out_step = matrix.panel_bytes / (matrix.columns / columns);
    for (int panel = begin; panel < end; panel++) {
        uint8_t *out = (uint8_t *)matrix.panels + panel * matrix.panel_bytes;
        stretch from = {.type = type,
                        .first = job->data + row_bytes * panel * BQ_PANEL_ROWS,
                        .row_bytes = row_bytes,
                        .rows = bq_min(BQ_PANEL_ROWS, matrix.rows - panel * BQ_PANEL_ROWS),
                        .columns = columns};
        const uint8_t *ahead = from.first + row_bytes * BQ_PANEL_ROWS;
        for (int column = 0; column < matrix.columns; column += columns, from.first += step, out += out_step) {
            // Reading 32 rows in step defeats the hardware's prefetcher, so the next panel is fetched in order
            // meanwhile.
            for (size_t i = 0; i < step * BQ_PANEL_ROWS; i += BQ_CACHE_LINE) __builtin_prefetch(ahead + i, 0, 2);
            ahead += step * BQ_PANEL_ROWS;
            if (!matrix.format.packing)
                move_floats(out, from);
            else if (type == BQ_Q2_0 || type == BQ_PQ2_0)
                move_two_bit_codes(out, from);
            else
                convert_blocks(out, matrix.format, from);
        }
        if (may_be_ternary(matrix.format) && has_code_3(out - matrix.panel_bytes, &matrix)) job->has_code_3 = true;
    }
}

static void compare_scale_pairs(void *context, int begin, int end, int thread) {
    (void)thread;
    packing *job = context;
    const size_t row_bytes = bq_type_bytes(BQ_Q2_0, job->tensor->columns);
    bool differ = false;
    for (const uint8_t *pair = job->data + begin * row_bytes; pair < job->data + end * row_bytes; pair += 36)
        differ |= bq_read16(pair) != bq_read16(pair + 18);
    if (differ) job->scales_differ = true;
}

bool bq_matrix_pack(bq_matrix *matrix, const bq_tensor *tensor, const uint8_t *data, bq_arena *arena, bq_pool *pool) {
    bq_matrix packed = bq_matrix_layout(tensor);
    packing job = {.tensor = tensor, .data = data, .matrix = &packed};
    // Bonsai's Q2_0 files write each scale of 128 weights twice. Joining the halves makes them equal to its other
    // files.
    if (tensor->type == BQ_Q2_0 && tensor->columns % 128 == 0) {
        bq_pool_run(pool, compare_scale_pairs, &job, tensor->rows);
        if (!job.scales_differ) packed = bq_integer_layout(tensor, bq_file_type_of(BQ_PQ2_0)->format);
    }
    int panels = bq_panel_count(tensor->rows);
    if (!(packed.panels = bq_arena_take(arena, packed.panel_bytes * panels))) return false;
    bq_pool_run(pool, pack_panels, &job, panels);
    packed.ternary = may_be_ternary(packed.format) && !job.has_code_3;
    *matrix = packed;
    return true;
}
