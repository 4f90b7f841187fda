// Takes tensors by role, checks each against its layer, and hands it to the back end.
#include <math.h>
#include <stdio.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "core/portable_math.h"
#include "model/roles.h"

static bool is_loaded(const bq_role *to) { return to->matrix ? to->matrix->panels != NULL : *to->floats != NULL; }

static bool refuse(int layer, const char *name, const char *fault) {
    return layer < 0 ? bq_fail("tensor %.100s %s", name, fault)
                     : bq_fail("tensor blk.%d.%.100s %s", layer, name, fault);
}

// Both are filled with zeros to whole panels, as a product's results are. So a width need not be a multiple of 32.
static size_t array_bytes(int rows, int columns) {
    return sizeof(float) * bq_round_up((size_t)rows * columns, BQ_PANEL_ROWS);
}

static bq_tensor padded(bq_tensor tensor) {
    tensor.columns = bq_padded_rows(tensor.columns);
    return tensor;
}

uint64_t bq_tensor_bytes(const bq_tensor *tensor) {
    if (!bq_stored_bytes(tensor)) return 0;
    const bq_tensor wide = padded(*tensor);
    return bq_round_up(tensor->is_array ? array_bytes(tensor->rows, tensor->columns) : bq_matrix_bytes(&wide),
                       BQ_CACHE_LINE);
}

// Matrices of one width share one sign vector, which is how a product knows that they can share a transform.
static const float *find_signs(bq_engine *engine, const bq_tensor *tensor) {
    for (int i = 0; i < BQ_MAX_SIGN_VECTORS; i++) {
        if (engine->signs[i].width == tensor->columns) return engine->signs[i].values;
        if (engine->signs[i].width) continue;
        float *values = bq_arena_take(&engine->weights, tensor->columns * sizeof *values);
        if (!values) return NULL;
        for (int column = 0; column < tensor->columns; column++) values[column] = tensor->signs[column];
        engine->signs[i].width = tensor->columns;
        return engine->signs[i].values = engine->backend->load_floats(engine, values, tensor->columns);
    }
    bq_fail("rotated tensors have more than %d input widths", BQ_MAX_SIGN_VECTORS);
    return NULL;
}

// Only a float matrix can need this, since every other type comes in blocks of at least 32.
static bool load_padded(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const uint8_t *data) {
    const bq_tensor wide = padded(*tensor);
    const size_t row_bytes = bq_type_bytes(tensor->type, tensor->columns),
                 pitch = bq_type_bytes(wide.type, wide.columns);
    bq_arena copy;
    if (!bq_arena_open(&copy, wide.rows * pitch)) return false;
    for (size_t row = 0; row < (size_t)wide.rows; row++)
        memcpy(copy.base + row * pitch, data + row * row_bytes, row_bytes);
    const bool done = engine->backend->load_matrix(engine, matrix, &wide, copy.base);
    bq_arena_close(&copy);
    return done;
}

static bool load_matrix(bq_engine *engine, int layer, const bq_role *to, const bq_tensor *tensor, const void *data) {
    const float *signs = NULL;
    if (tensor->signs) {
        const int block = engine->architecture.hadamard_block;
        if (block < BQ_LANES || block & (block - 1) || tensor->columns % bq_max(block, BQ_PANEL_ROWS))
            return refuse(layer, to->name,
                          "needs a Hadamard block that divides its width and is a power of two from 16");
        if (!(signs = find_signs(engine, tensor))) return false;
    }
    if (tensor->columns % BQ_PANEL_ROWS ? !load_padded(engine, to->matrix, tensor, data)
                                        : !engine->backend->load_matrix(engine, to->matrix, tensor, data))
        return false;
    to->matrix->signs = signs;
    return true;
}

static bool load_floats(bq_engine *engine, int layer, const bq_role *to, const bq_tensor *tensor, const void *data) {
    if (tensor->type > BQ_BF16 || tensor->signs) return refuse(layer, to->name, "must be plain F32, F16 or BF16");
    const size_t rows = to->rows, columns = to->columns;
    float *values = bq_arena_take(&engine->weights, array_bytes(to->rows, to->columns));
    if (!values) return false;
    for (size_t i = 0; i < rows * columns; i++)
        values[to->convert == BQ_TRANSPOSED ? i % columns * rows + i / columns : i] =
            bq_stored_float(tensor->type, data, i);
    for (size_t i = 0; i < columns; i++) {
        if (to->norm) values[i] += to->norm_spec.offset;
        if (to->convert == BQ_NEGATED_EXP) values[i] = (float)-bq_exp(values[i]);
        if (to->convert == BQ_OVER_ROOT_OF_WIDTH) values[i] /= sqrtf((float)columns);
        for (int k = 0; to->convert == BQ_ROPE_DIVISORS && k < engine->kind_count; k++)
            if (!engine->kinds[k].spec->rope.ignores_rope_freqs) engine->kinds[k].frequencies[i] /= values[i];
    }
    if (to->norm) to->norm->epsilon = to->norm_spec.epsilon;
    return (*to->floats = engine->backend->load_floats(engine, values, rows * columns));
}

bool bq_engine_load(bq_engine *engine, int32_t layer, const char *name, const bq_tensor *tensor, const void *data,
                    uint64_t data_bytes) {
    if (engine->sealed) return refuse(layer, name, "comes after the engine was sealed");
    bq_roles roles;
    bq_list_roles(engine, layer, &roles);
    for (const bq_role *to = roles.all; to < roles.all + roles.count; to++) {
        if (strcmp(to->name, name)) continue;
        if (is_loaded(to)) return refuse(layer, name, "is loaded twice");
        if (tensor->rows != to->rows || tensor->columns != to->columns) {
            char fault[100];
            snprintf(fault, sizeof fault, "is %d x %d, not %d x %d", tensor->rows, tensor->columns, to->rows,
                     to->columns);
            return refuse(layer, name, fault);
        }
        if (!data_bytes || data_bytes != bq_stored_bytes(tensor))
            return refuse(layer, name, "does not have the size that its type and shape need");
        return (to->matrix ? load_matrix : load_floats)(engine, layer, to, tensor, data);
    }
    return refuse(layer, name, "has no place in this architecture");
}

bool bq_engine_seal(bq_engine *engine) {
    for (int layer = -1; layer < bq_all_layers(&engine->architecture); layer++) {
        bq_roles roles;
        bq_list_roles(engine, layer, &roles);
        for (const bq_role *to = roles.all; to < roles.all + roles.count; to++)
            if (!to->optional && !is_loaded(to)) return refuse(layer, to->name, "is missing");
    }
    if (!engine->output.panels) engine->output = engine->embedding; // a tied head; rotated if the table is
    if (!engine->head.embedding.panels) engine->head.embedding = engine->embedding;
    if (!engine->head.output.panels) engine->head.output = engine->output;
    if (!engine->head.output_norm.weights) engine->head.output_norm = engine->output_norm;
    for (bq_layer *layer = engine->layers; layer < engine->layers + engine->architecture.layer_count; layer++)
        layer->regroups =
            !layer->spec.delta_net.grouped_heads && engine->architecture.grouped_values && layer->mixer_out.signs;
    return engine->sealed = bq_arena_make_read_only(&engine->weights);
}
