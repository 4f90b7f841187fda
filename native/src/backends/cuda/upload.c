// Weights are packed as for the CPU, widened if the GPU has no kernel for their codes, and copied to the device.
#include "backends/cuda/device.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "model/panels/file_types.h"

typedef struct {
    const bq_matrix *narrow, *wide;
} widening;

static bool fits_a_layout(bq_format format) { return !format.minima && !format.two_level; }

// The groups and scales stay, so every product keeps its bits.
static bq_format widened(bq_format format) {
    if (!format.packing) return format;
    return format.group == BQ_Q8_GROUP ? BQ_Q8_FORMAT
                                       : (bq_format){.packing = BQ_2_BITS, .offset = 1, .group = format.group};
}

static size_t panel_bytes(bq_format format, int columns) { return columns / format.group * bq_block_bytes(format); }

uint64_t bq_gpu_tensor_bytes(const bq_tensor *tensor) {
    const uint64_t on_host = bq_tensor_bytes(tensor);
    if (!on_host) return 0;
    const bq_format format = bq_file_type_of(tensor->type)->format;
    if (!format.packing) return on_host;
    if (!fits_a_layout(format)) return 0;
    return panel_bytes(widened(format), tensor->columns) * bq_ceil_div(tensor->rows, BQ_PANEL_ROWS);
}

static void widen_panels(void *context, int begin, int end, int thread) {
    (void)thread;
    const widening *job = context;
    const bq_format from = job->narrow->format, to = job->wide->format;
    const size_t groups = job->narrow->columns / from.group;
    for (size_t block = begin * groups; block < end * groups; block++)
        for (int row = 0; row < BQ_PANEL_ROWS; row++) {
            bq_block_row plain;
            bq_block_read(&plain, job->narrow->panels + block * bq_block_bytes(from), from, row);
            for (int i = 0; i < from.group; i++) plain.codes[i] += (uint8_t)(to.offset - from.offset);
            bq_block_write((uint8_t *)job->wide->panels + block * bq_block_bytes(to), to, row, &plain, 0);
        }
}

static bool widen(bq_matrix *matrix, bq_arena *staging, bq_pool *pool) {
    const bq_matrix narrow = *matrix;
    const int panels = bq_ceil_div(matrix->rows, BQ_PANEL_ROWS);
    matrix->format = widened(narrow.format);
    if (matrix->format.packing == narrow.format.packing) return true;
    matrix->panel_bytes = panel_bytes(matrix->format, matrix->columns);
    if (!(matrix->panels = bq_arena_take(staging, panels * matrix->panel_bytes))) return false;
    bq_pool_run(pool, widen_panels, &(widening){&narrow, matrix}, panels);
    return true;
}

static const uint8_t *upload(bq_gpu *gpu, const uint8_t *data, size_t bytes) {
    uint8_t *copy = bq_arena_take(&gpu->weights, bytes);
    if (!copy) return NULL;
    bq_gpu_copy(gpu, copy, data, bytes);
    return bq_gpu_finish(gpu) ? copy : NULL;
}

bool bq_gpu_load_matrix(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data) {
    bq_arena staging;
    if (!bq_arena_open(&staging, 2 * (bq_matrix_bytes(tensor) + bq_gpu_tensor_bytes(tensor)))) return false;
    bq_matrix packed;
    const bool done =
        bq_matrix_pack(&packed, tensor, data, &staging, engine->pool) && widen(&packed, &staging, engine->pool) &&
        (packed.panels =
             upload(engine->gpu, packed.panels, packed.panel_bytes * bq_ceil_div(packed.rows, BQ_PANEL_ROWS)));
    bq_arena_close(&staging);
    if (done) *matrix = packed;
    return done;
}

bool bq_gpu_seal(bq_engine *engine) {
    return (engine->gpu->floats = upload(engine->gpu, engine->weights.base, engine->weights.used));
}

static bq_gpu_layout layout_of(const bq_matrix *matrix) {
    if (matrix->format.packing == BQ_BYTES) return BQ_GPU_BYTES;
    if (matrix->format.packing) return matrix->format.group == 128 ? BQ_GPU_2_BITS_128 : BQ_GPU_2_BITS_64;
    return matrix->element == BQ_ELEMENT_F32   ? BQ_GPU_F32
           : matrix->element == BQ_ELEMENT_F16 ? BQ_GPU_F16
                                               : BQ_GPU_BF16;
}

bq_gpu_matrix bq_gpu_matrix_of(const bq_engine *engine, const bq_matrix *matrix) {
    return (bq_gpu_matrix){.panels = matrix->panels,
                           .panel_bytes = matrix->panel_bytes,
                           .panel_count = bq_ceil_div(matrix->rows, BQ_PANEL_ROWS),
                           .columns = matrix->columns,
                           .layout = layout_of(matrix),
                           .signs = bq_gpu_floats(engine, matrix->signs)};
}
