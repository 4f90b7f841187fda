// Takes tensors by name, checks each against the architecture, and stores it in the weights' arena.
#include <stdio.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "engine/model.h"

// Where a tensor goes: into a matrix, or into an array of floats, which is stored transposed.
typedef struct {
    const char *name;
    int rows, columns;
    bq_matrix *matrix;
    const float **floats;
} destination;

enum { MAX_DESTINATIONS = 16 };

// Fills `out` with the tensors of a layer, or for -1 with those outside the layers, and returns their number.
static int list_destinations(bq_engine *engine, int index, destination *out) {
    const bq_architecture *a = &engine->architecture;
    destination *next = out;
#define MATRIX(name, rows, columns, field) *next++ = (destination){name, rows, columns, &field, NULL}
#define FLOATS(name, rows, columns, field)                                                                             \
    *next++ = (destination) { name, rows, columns, NULL, &field }
    if (index < 0) {
        MATRIX("token_embd.weight", a->vocab_size, a->width, engine->embedding);
        MATRIX("output.weight", a->vocab_size, a->width, engine->output);
        FLOATS("output_norm.weight", 1, a->width, engine->output_norm);
        return (int)(next - out);
    }
    bq_layer *layer = &engine->layers[index];
    FLOATS("attn_norm.weight", 1, a->width, layer->mixer_norm);
    FLOATS("ffn_norm.weight", 1, a->width, layer->ffn_norm);
    MATRIX("ffn_gate.weight", a->ffn_width, a->width, layer->ffn_in[BQ_FFN_GATE]);
    MATRIX("ffn_up.weight", a->ffn_width, a->width, layer->ffn_in[BQ_FFN_UP]);
    MATRIX("ffn_down.weight", a->width, a->ffn_width, layer->ffn_out);
    if (layer->recurrent) {
        MATRIX("attn_qkv.weight", bq_conv_channels(a), a->width, layer->mixer_in[BQ_DELTA_QKV]);
        MATRIX("attn_gate.weight", bq_delta_width(a), a->width, layer->mixer_in[BQ_DELTA_GATE]);
        MATRIX("ssm_alpha.weight", a->delta_value_heads, a->width, layer->mixer_in[BQ_DELTA_ALPHA]);
        MATRIX("ssm_beta.weight", a->delta_value_heads, a->width, layer->mixer_in[BQ_DELTA_BETA]);
        MATRIX("ssm_out.weight", a->width, bq_delta_width(a), layer->mixer_out);
        FLOATS("ssm_conv1d.weight", bq_conv_channels(a), a->conv_taps, layer->conv);
        FLOATS("ssm_a", 1, a->delta_value_heads, layer->decay_rate);
        FLOATS("ssm_dt.bias", 1, a->delta_value_heads, layer->decay_bias);
        FLOATS("ssm_norm.weight", 1, a->delta_head_size, layer->delta_norm);
        return (int)(next - out);
    }
    MATRIX("attn_q.weight", bq_query_width(a), a->width, layer->mixer_in[BQ_QUERY]);
    MATRIX("attn_k.weight", bq_kv_width(a), a->width, layer->mixer_in[BQ_KEY]);
    MATRIX("attn_v.weight", bq_kv_width(a), a->width, layer->mixer_in[BQ_VALUE]);
    MATRIX("attn_output.weight", a->width, bq_attention_width(a), layer->mixer_out);
    if (a->qk_norm) {
        FLOATS("attn_q_norm.weight", 1, a->head_size, layer->query_norm);
        FLOATS("attn_k_norm.weight", 1, a->head_size, layer->key_norm);
    }
    return (int)(next - out);
#undef MATRIX
#undef FLOATS
}

static bool is_loaded(const destination *to) { return to->matrix ? to->matrix->panels != NULL : *to->floats != NULL; }

static bool refuse(int layer, const char *name, const char *fault) {
    return layer < 0 ? bq_fail("tensor %.100s %s", name, fault)
                     : bq_fail("tensor blk.%d.%.100s %s", layer, name, fault);
}

uint64_t bq_tensor_bytes(const bq_tensor *tensor) {
    if (!bq_stored_bytes(tensor)) return 0;
    // Norms and biases have one row, and a convolution has too few columns for any matrix.
    bool is_array = tensor->rows == 1 || tensor->columns % BQ_Q8_GROUP;
    return bq_round_up(is_array ? sizeof(float) * tensor->rows * tensor->columns : bq_matrix_bytes(tensor),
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
        return engine->signs[i].values = values;
    }
    bq_fail("rotated tensors have more than %d input widths", BQ_MAX_SIGN_VECTORS);
    return NULL;
}

static bool load_matrix(bq_engine *engine, int layer, const destination *to, const bq_tensor *tensor,
                        const void *data) {
    const float *signs = NULL;
    if (tensor->signs) {
        const int block = engine->architecture.hadamard_block;
        if (block < BQ_LANES || block & (block - 1) || tensor->columns % block)
            return refuse(layer, to->name,
                          "needs a Hadamard block that divides its width and is a power of two from 16");
        if (!(signs = find_signs(engine, tensor))) return false;
    }
    if (!bq_matrix_pack(to->matrix, tensor, data, &engine->weights, engine->pool)) return false;
    to->matrix->signs = signs;
    return true;
}

static bool load_floats(bq_engine *engine, int layer, const destination *to, const bq_tensor *tensor,
                        const void *data) {
    if (tensor->type > BQ_BF16 || tensor->signs) return refuse(layer, to->name, "must be plain F32, F16 or BF16");
    float *values = bq_arena_take(&engine->weights, sizeof *values * to->rows * to->columns);
    if (!values) return false;
    for (size_t row = 0; row < (size_t)to->rows; row++)
        for (size_t column = 0; column < (size_t)to->columns; column++)
            values[column * to->rows + row] = bq_stored_float(tensor->type, data, row * to->columns + column);
    *to->floats = values;
    return true;
}

bool bq_engine_load(bq_engine *engine, int32_t layer, const char *name, const bq_tensor *tensor, const void *data,
                    uint64_t data_bytes) {
    if (engine->sealed) return refuse(layer, name, "comes after the engine was sealed");
    destination all[MAX_DESTINATIONS];
    int count = layer < engine->architecture.layers ? list_destinations(engine, layer, all) : 0;
    for (const destination *to = all; to < all + count; to++) {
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
    if (!engine->output.panels) engine->output = engine->embedding; // a tied head; rotated if the table is
    for (int layer = -1; layer < engine->architecture.layers; layer++) {
        destination all[MAX_DESTINATIONS];
        for (int i = 0, count = list_destinations(engine, layer, all); i < count; i++)
            if (!is_loaded(&all[i])) return refuse(layer, all[i].name, "is missing");
    }
    return engine->sealed = bq_arena_make_read_only(&engine->weights);
}
