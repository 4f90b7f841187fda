// Weights are packed as for the CPU, widened if the GPU has no kernel for their codes, and copied to the device.
#include "backends/cpu/pack.h"
#include "backends/cuda/gpu.h"
#include "core/handle.h"
#include "model/panels/file_types.h"

typedef struct {
    const bq_matrix *narrow, *wide;
} widening;

// The groups and scales stay, so every product keeps its bits.
static bq_format widened(bq_format format) {
    if (!format.packing) return format;
    if (bq_gpu_takes_blocks(format)) {
        if (format.packing == BQ_2_BITS || format.packing == BQ_3_BITS || format.packing == BQ_4_BITS)
            format.packing = BQ_4_BITS;
        else
            format.packing = BQ_BYTES, format.offset = BQ_Q8_OFFSET;
        return format;
    }
    return format.group == BQ_Q8_GROUP ? BQ_Q8_FORMAT
                                       : (bq_format){.packing = BQ_2_BITS, .offset = 1, .group = format.group};
}

static size_t panel_bytes(bq_format format, int columns) {
    return columns / bq_block_columns(format) * bq_block_bytes(format);
}

uint64_t bq_gpu_tensor_bytes(const bq_tensor *tensor) {
    const uint64_t on_host = bq_tensor_bytes(tensor);
    if (!on_host) return 0;
    const bq_format format = bq_file_type_of(tensor->type)->format;
    if (!format.packing) return on_host;
    return panel_bytes(widened(format), tensor->columns) * bq_panel_count(tensor->rows);
}

static void widen_panels(void *context, int begin, int end, int thread) {
    (void)thread;
    const widening *job = context;
    const bq_format from = job->narrow->format, to = job->wide->format;
    const size_t blocks = job->narrow->columns / bq_block_columns(from);
    for (size_t block = begin * blocks; block < end * blocks; block++)
        for (int row = 0; row < BQ_PANEL_ROWS; row++) {
            bq_block_row plain;
            bq_block_read(&plain, job->narrow->panels + block * bq_block_bytes(from), from, row);
            for (int i = 0; i < bq_block_columns(from); i++) plain.codes[i] += (uint8_t)(to.offset - from.offset);
            bq_block_write((uint8_t *)job->wide->panels + block * bq_block_bytes(to), to, row, &plain, 0);
        }
}

static bool widen(bq_matrix *matrix, bq_arena *staging, bq_pool *pool) {
    const bq_matrix narrow = *matrix;
    const int panels = bq_panel_count(matrix->rows);
    matrix->format = widened(narrow.format);
    if (matrix->format.packing == narrow.format.packing) return true;
    matrix->panel_bytes = panel_bytes(matrix->format, matrix->columns);
    if (!(matrix->panels = bq_arena_take(staging, panels * matrix->panel_bytes))) return false;
    bq_pool_run(pool, widen_panels, &(widening){&narrow, matrix}, panels);
    return true;
}

static const void *upload(bq_engine *engine, const void *data, size_t bytes) {
    uint8_t *copy = bq_arena_take(&bq_gpu_of(engine)->weights, bytes);
    if (!copy) return NULL;
    engine->backend->copy(engine, copy, data, bytes);
    return engine->backend->finish(engine) ? copy : NULL;
}

bool bq_gpu_load_matrix(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data) {
    bq_pool *pool = bq_gpu_of(engine)->pool;
    bq_arena staging;
    if (!bq_arena_open(&staging, 2 * (bq_matrix_bytes(tensor) + bq_gpu_tensor_bytes(tensor)))) return false;
    bq_matrix packed;
    const bool done = bq_matrix_pack(&packed, tensor, data, &staging, pool) && widen(&packed, &staging, pool) &&
                      (packed.panels = upload(engine, packed.panels, packed.panel_bytes * bq_panel_count(packed.rows)));
    bq_arena_close(&staging);
    if (done) *matrix = packed;
    return done;
}

const float *bq_gpu_load_floats(bq_engine *engine, const float *values, size_t count) {
    return upload(engine, values, count * sizeof *values);
}
